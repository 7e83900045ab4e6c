"""Small experiments that test the papers' claims, and the table of how they came out."""
