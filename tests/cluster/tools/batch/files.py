import json


def row(custom_id, prompt="river", **body):
    body = {"model": "tiny", "prompt": prompt, "max_tokens": 4, "temperature": 0} | body
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def write_rows(path, rows):
    path.write_text("".join(f"{e if isinstance(e, str) else json.dumps(e)}\n" for e in rows))
    return path


def results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
