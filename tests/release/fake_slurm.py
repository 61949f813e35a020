"""Stands in for Slurm's commands, with the rows in slurm.json: fake_slurm.py FOLDER COMMAND ARGS"""

import json
import os
import sys
from pathlib import Path

folder, command, *arguments = sys.argv[1:]
options = dict(argument.partition("=")[::2] for argument in arguments)
if command == "squeue" and "SQUEUE_FORMAT2" in os.environ:
    options["--Format"] = os.environ["SQUEUE_FORMAT2"]

if "--version" in options:
    print("slurm 22.05.8")
elif "--Format" in options:
    columns = [column.split(":") for column in options["--Format"].split(",")]
    for row in json.loads(Path(folder, "slurm.json").read_text())[command]:
        name = row.get("JobID") or row["NodeList"]
        if options.get("--jobs", options.get("--nodes", name)) == name:
            print("".join(row.get(field, "(null)") + end for field, end in columns))
elif command == "sbatch":
    call = {"arguments": arguments, "environment": dict(os.environ), "cwd": str(Path.cwd())}
    call["umask"] = os.umask(0o022)
    Path(folder, "sbatch.json").write_text(json.dumps(call))
    jobs = json.loads(Path(folder, "slurm.json").read_text())
    script = next(argument for argument in arguments if not argument.startswith("-"))
    new = {"JobID": "3", "JobArrayID": "3", "State": "PENDING", "Command": script}
    jobs["squeue"].append(jobs["squeue"][0] | new)
    Path(folder, "slurm.json").write_text(json.dumps(jobs))
    print(3)
