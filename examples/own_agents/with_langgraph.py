"""An agent on LangGraph: `python with_langgraph.py "What is 812 * 94?"`."""

import sys

from arithmetic import calculator
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

model = ChatOpenAI(model="gpt-5").bind_tools([calculator])

graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([calculator]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")

if __name__ == "__main__":
    state = graph.compile().invoke({"messages": [{"role": "user", "content": sys.argv[1]}]})
    print(state["messages"][-1].content)
