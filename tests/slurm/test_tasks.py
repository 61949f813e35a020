"""Launchers in tasks as users start them: under wrappers, from shells, and without variables."""

import os
import pty

import pytest

SHOW = """import os
os.write(1, f"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}\\n".encode())"""
RUN = "resurge run --no-warm-start show.py"
WITHOUT_VARIABLES = 'env -i PATH="$PATH" RESURGE_CONFIG="$RESURGE_CONFIG"'


@pytest.fixture
def shell(bare):
    """Return a function that types a command. Its launchers are Slurm's own children."""
    (bare.work / "show.py").write_text(SHOW)
    bare.forks_launchers = False
    yield bare.shell
    bare.forks_launchers = True


def ranks(text):
    return sorted(line.strip() for line in text.splitlines() if line.strip().startswith("rank "))


def test_a_step_that_inherits_the_variables_of_a_shell_trains_together(shell):
    done = shell(f"SLURM_PTY_PORT=1234 srun -N2 {RUN}")
    assert ranks(done.stdout) == ["rank 0 of 2", "rank 1 of 2"]
    assert "warning" not in done.stderr


def test_workers_get_slurms_restart_count_and_not_an_inherited_one(shell, bare):
    (bare.work / "count.py").write_text("import os; print(os.environ['SLURM_RESTART_COUNT'])")
    assert shell("SLURM_RESTART_COUNT=3 srun resurge run count.py").stdout == "0\n"


def test_a_command_in_an_interactive_shell_trains_alone_and_says_so(shell):
    ours, theirs = pty.openpty()
    os.write(ours, f"{RUN} >out 2>&1; exit\n".encode())
    done = shell("srun -N2 --pty bash --norc >&0; cat out", stdin=theirs)
    assert ranks(done.stdout) == ["rank 0 of 1"]
    assert "2 tasks do not train together, since this is its interactive shell" in done.stdout


def test_tasks_without_slurms_variables_do_not_each_train_alone(shell):
    done = shell(f"srun -N2 {WITHOUT_VARIABLES} {RUN}", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("has several tasks, but Slurm's variables are missing") == 2


def test_a_single_task_needs_no_variables(shell, bare):
    assert ranks(shell(f"srun -n1 {WITHOUT_VARIABLES} {RUN}").stdout) == ["rank 0 of 1"]
    assert not list(bare.work.glob(".resurge-step-*"))


def test_a_wrapper_that_would_die_of_the_warning_signal_is_named_at_the_start(shell):
    assert "bash will die of it" in shell(f"srun bash -c '{RUN}; true'").stderr
    assert "SIGUSR1" not in shell(f"srun bash -c 'exec {RUN}'").stderr


def test_a_checkpointer_under_torchrun_warns_that_it_will_not_save(shell, bare):
    (bare.work / "finish").touch()
    done = shell("srun torchrun --standalone --local-addr=127.0.0.1 train.py")
    assert "nothing will be saved; use `resurge run` in its place" in done.stderr
