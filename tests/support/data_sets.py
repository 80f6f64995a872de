"""Small data sets, and a script that shows which of their rows it has been given."""

import json

# In the folder $NOTES it logs each text. There a file hold-TEXT makes it wait, and die-TEXT makes it die once.
NOTING = """
import json, os, pathlib, time
from sagemaker_hf_inference import InferenceError

NOTES = pathlib.Path(os.environ["NOTES"])

def load_fn(model_dir): pass

def predict_fn(data, model):
    text = data["inputs"]
    with (NOTES / "log").open("a") as log:
        log.write(json.dumps([text, os.getpid()]) + "\\n")
    while (NOTES / f"hold-{text}").exists():
        time.sleep(0.02)
    if (note := NOTES / f"die-{text}").exists():
        note.unlink()
        os.kill(os.getpid(), 9)
    if text == "bad":
        raise InferenceError("Not that one.")
    return {"read": text}
"""


def lines_in(path):
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def predicted(notes):
    return [text for text, _ in lines_in(notes / "log")]


def write_parts(folder, parts, rows):
    """Files of JSON Lines whose texts are PART.ROW. Gives all those."""
    folder.mkdir(exist_ok=True)
    for part in range(parts):
        (folder / f"{part}.jsonl").write_text("".join(f'{{"text": "{part}.{row}"}}\n' for row in range(rows)))
    return [f"{part}.{row}" for part in range(parts) for row in range(rows)]
