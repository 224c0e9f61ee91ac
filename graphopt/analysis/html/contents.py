from graphopt.analysis.diff.page import diff_page as diff_page
