"""The inputs that contrast runs models on."""
