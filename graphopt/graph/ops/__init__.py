"""Add ops to a graph, in variants that every runtime gets right. Open a `Builder`, then call functions on tensors."""
