"""Exact regression by Newton's method, from the clients' gradients and Hessians."""
