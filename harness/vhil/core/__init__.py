"""What every layer shares: errors, records, the device protocols and the messages."""
