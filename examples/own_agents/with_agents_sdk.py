"""An agent on the OpenAI Agents SDK: `python with_agents_sdk.py "What is 812 * 94?"`."""

import sys

from agents import Agent, Runner, function_tool
from arithmetic import calculator

agent = Agent(name="Assistant", tools=[function_tool(calculator)])

if __name__ == "__main__":
    print(Runner.run_sync(agent, sys.argv[1]).final_output)
