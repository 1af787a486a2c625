"""Speed, memory and detection benchmarks. A regular package, since Opacus installs one of the same name."""
