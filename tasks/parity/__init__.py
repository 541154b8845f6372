"""onnx-parity: does an ONNX export equal its Paddle model?"""
