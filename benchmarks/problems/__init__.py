"""Workloads and their accuracy criteria, shared by lyapjax and its peers."""
