def variety(completions):
    return [len(set(reply["content"])) for (reply,) in completions]
