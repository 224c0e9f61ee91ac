"""Add ops to a graph, in the forms that every runtime gets right. Open a `Builder`, then call functions on tensors."""
