"""From any method's final models to a site's predictor: fine-tune, blend, calibrate, and fall back."""
