"""What several image-only methods have in common: views, a teacher, a queue and a centre."""
