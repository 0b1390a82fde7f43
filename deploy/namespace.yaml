apiVersion: v1
kind: Namespace
metadata:
  name: enginefleet
  labels:
    pod-security.kubernetes.io/enforce: restricted
