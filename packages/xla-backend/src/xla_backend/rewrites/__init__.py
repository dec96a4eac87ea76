"""From ATen to ATen."""
