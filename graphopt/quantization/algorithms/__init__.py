"""Ways to round weights and to choose bit widths. They know nothing of graphs."""
