"""The client for trainers. Importing it loads neither torch nor the Kubernetes client."""
