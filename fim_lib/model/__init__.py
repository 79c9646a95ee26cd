"""The system model of Sections II and III: pure, batched, differentiable torch."""
