//! The gpuwatch trace format.
