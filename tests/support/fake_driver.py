"""NVIDIA's tool, for a machine with no GPU."""

import os


def nvidia_smi(folder, free_mib, total_mib=16_000):
    """Write one that lists a GPU for each figure in `free_mib`, and give the variables by which it is found."""
    listing = "".join(f"GPU {index}: A10G (UUID: GPU-{index}abc)\n" for index in range(len(free_mib)))
    memory = "".join(f"{index}, {total_mib}, {free}\n" for index, free in enumerate(free_mib))
    folder.mkdir(exist_ok=True)
    for_mms = "index\n" + "".join(f"{index}\n" for index in range(len(free_mib)))
    answers = f'-L) printf "{listing}";; --query-gpu=index) printf "{for_mms}";; *) printf "{memory}";;'
    (folder / "nvidia-smi").write_text(f'#!/bin/sh\ncase "$1" in {answers} esac\n')
    (folder / "nvidia-smi").chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
