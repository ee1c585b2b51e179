import subprocess

from helpers import fit

import trainer


def test_each_stretch_keeps_its_commit_and_a_change_is_shown(capsys):
    def commit():
        git = ["git", "-c", "user.name=a", "-c", "user.email=a@localhost"]
        subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "a"], check=True)
        return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    subprocess.run(["git", "init", "-q"], check=True)
    first = commit()
    fit("run", "train.time_limit=1e-6")
    trainer.fit(["resume=run", "train.time_limit=1e-6"])
    second = commit()
    result = trainer.fit(["resume=run"])
    assert [(part["from_step"], part["git_commit"]) for part in result["stretches"]] == [(0, first), (2, second)]
    assert result["git_commit"] == first and f"git_commit {first} → {second}" in capsys.readouterr().out
