"""Which problems to practise."""
