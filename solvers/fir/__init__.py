"""Long filters on few channels: FIR filters, resampling and state-space layers."""
