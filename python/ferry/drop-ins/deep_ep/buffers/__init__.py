"""V1's and V2's buffers."""
