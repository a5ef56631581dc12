"""An agent on the `openai` package: `python with_openai.py "What is 812 * 94?"`."""

import json
import sys

from arithmetic import calculator
from openai import OpenAI

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "calculator",
            "description": calculator.__doc__,
            "parameters": {
                "type": "object",
                "properties": {"expression": {"type": "string"}},
                "required": ["expression"],
            },
        },
    }
]


def answer(question, client):
    messages = [{"role": "user", "content": question}]
    for _ in range(3):
        completion = client.chat.completions.create(model="gpt-5", messages=messages, tools=TOOLS)
        messages.append(reply := completion.choices[0].message)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            result = calculator(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return reply.content


def solve(task, client):
    """For env.agent, which saves starting a process for each episode."""
    return answer(task.question, client)


if __name__ == "__main__":
    print(answer(sys.argv[1], OpenAI()))
