"""What `make figures` measures, and how the manual shows it. Each other module is one topic."""
