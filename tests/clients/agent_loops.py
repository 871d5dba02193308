"""Runs in the agent clients' environment: `agent_loops.py CLIENT BASE_URL` prints one JSON line for each loop.

Each loop asks for a sum, runs the `add` that the model calls, and returns the model's answer. Clients keep their
default routes and settings, and their tracing is off.
"""

import asyncio
import itertools
import json
import os
import sys

from pydantic import BaseModel

QUESTION = "What is 1200 + 34?"
calls = []


class Answer(BaseModel):
    total: int


def add(a: int, b: int) -> int:
    """Add two numbers."""
    calls.append([a, b])
    return a + b


class Operands(BaseModel):
    a: int
    b: int


async def openai_chat(is_streamed, is_typed):
    import openai

    messages = [{"role": "user", "content": QUESTION}]
    fields = {"model": "any", "messages": messages, "tools": [openai.pydantic_function_tool(Operands, name="add")]}
    fields |= {"response_format": Answer} if is_typed else {}
    with openai.OpenAI() as client:
        for _ in range(2):
            if is_streamed:
                with client.chat.completions.stream(**fields) as stream:
                    message = stream.get_final_completion().choices[0].message
            else:
                message = client.chat.completions.parse(**fields).choices[0].message
            messages.append(message)
            for call in message.tool_calls or ():
                result = add(**dict(call.function.parsed_arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return message.parsed if is_typed else message.content


async def openai_responses(is_streamed, is_typed):
    import openai

    items = [{"role": "user", "content": QUESTION}]
    fields = {"model": "any", "input": items, "tools": [openai.pydantic_function_tool(Operands, name="add")]}
    fields |= {"text_format": Answer} if is_typed else {}
    with openai.OpenAI() as client:
        for _ in range(2):
            if is_streamed:
                with client.responses.stream(**fields) as stream:
                    response = stream.get_final_response()
            else:
                response = client.responses.parse(**fields)
            items += response.output
            for call in (item for item in response.output if item.type == "function_call"):
                result = add(**dict(call.parsed_arguments))
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": str(result)})
    return response.output_parsed if is_typed else response.output_text


async def agents_sdk(is_streamed, is_typed):
    from agents import Agent, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    agent = Agent(name="adder", model="any", tools=[function_tool(add)], output_type=Answer if is_typed else None)
    if not is_streamed:
        return (await Runner.run(agent, QUESTION)).final_output
    result = Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_ai(is_streamed, is_typed):
    from pydantic_ai import Agent

    Agent.instrument_all(False)
    agent = Agent("openai:any", tools=[add], output_type=Answer if is_typed else str)
    if not is_streamed:
        return (await agent.run(QUESTION)).output
    async with agent.run_stream(QUESTION) as result:
        return await result.get_output()


async def langchain(is_streamed, is_typed):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="any"), tools=[add], response_format=Answer if is_typed else None)
    given = {"messages": [{"role": "user", "content": QUESTION}]}
    if is_streamed:
        events = list(agent.stream(given, stream_mode=["messages", "values"]))
        assert any(mode == "messages" and each[0].type == "AIMessageChunk" for mode, each in events)
        state = [each for mode, each in events if mode == "values"][-1]
    else:
        state = agent.invoke(given)
    return state["structured_response"] if is_typed else state["messages"][-1].content


async def main(client):
    for is_streamed, is_typed in itertools.product((False, True), repeat=2):
        calls.clear()
        answer = await client(is_streamed, is_typed)
        print(json.dumps({"streamed": is_streamed, "typed": is_typed, "calls": calls, "answer": repr(answer)}))


if __name__ == "__main__":
    os.environ["OPENAI_BASE_URL"] = os.environ["OPENAI_API_BASE"] = sys.argv[2]
    asyncio.run(main(globals()[sys.argv[1]]))
