"""The operator with 1,000 engines, on a real control plane. Nodes and agents are stand-ins."""
