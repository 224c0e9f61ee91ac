"""The op graph as users get it: a networkx MultiDiGraph too."""

from graphopt.graph.op_graph import Graph as Graph
