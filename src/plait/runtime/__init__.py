"""What happens at each call, and at each new input signature."""
