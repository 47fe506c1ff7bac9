//! Imports ONNX models as tensorlift graphs.
