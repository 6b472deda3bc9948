"""What every layer may use: errors, options, limits, the machine's resources, processes."""
