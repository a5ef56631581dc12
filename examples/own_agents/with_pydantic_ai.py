"""An agent on Pydantic AI: `python with_pydantic_ai.py "What is 812 * 94?"`."""

import sys

from arithmetic import calculator
from pydantic_ai import Agent

agent = Agent("openai:gpt-5", tools=[calculator])

if __name__ == "__main__":
    print(agent.run_sync(sys.argv[1]).output)
