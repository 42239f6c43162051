"""Importing this protects every gloo group of the tests as the package protects its own."""

from yafsdp_compile import _torch

(_for_good := _torch.distributed.one_gloo_worker()).__enter__()
