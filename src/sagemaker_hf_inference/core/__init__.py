"""What every other package uses: settings, errors, messages, limits, logs and hardware."""
