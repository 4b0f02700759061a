"""One tool-using agent in each real SDK. Only the URL and the key come from `chat`."""

import json

import agents
import anthropic
import openai
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

SYSTEM, MAX_TOKENS, MAX_TURNS = "Be brief.", 24, 4
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
agents.set_tracing_disabled(True)


def shout(text: str) -> str:
    """Say it louder."""
    return text.upper()


async def with_openai(question, chat, stream):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    tools = [{"type": "function", "function": {"name": "shout", "parameters": PARAMETERS}}]
    async with openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key) as client:
        for _ in range(MAX_TURNS):
            request = {"model": "gpt", "messages": messages, "tools": tools}
            if stream:
                async with client.chat.completions.with_streaming_response.create(
                    **request, stream=True
                ) as raw:
                    state = openai.lib.streaming.chat.ChatCompletionStreamState()
                    async for chunk in await raw.parse():
                        state.handle_chunk(chunk)
                response = state.current_completion_snapshot
            else:
                response = await client.chat.completions.create(**request)
            messages.append(message := response.choices[0].message)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                result = shout(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content or ""


async def with_anthropic(question, chat, stream):
    messages = [{"role": "user", "content": question}]
    tools = [{"name": "shout", "input_schema": PARAMETERS}]
    async with anthropic.AsyncAnthropic(base_url=chat.base_url, api_key=chat.api_key) as client:
        for _ in range(MAX_TURNS):
            request = {"model": "claude", "system": SYSTEM, "max_tokens": MAX_TOKENS}
            request |= {"messages": messages, "tools": tools}
            if stream:
                async with client.messages.stream(**request) as events:
                    reply = await events.get_final_message()
            else:
                reply = await client.messages.create(**request)
            if reply.stop_reason != "tool_use":
                break
            results = [
                {"type": "tool_result", "tool_use_id": use.id, "content": shout(**use.input)}
                for use in reply.content
                if use.type == "tool_use"
            ]
            messages += [{"role": "assistant", "content": reply.content}]
            messages += [{"role": "user", "content": results}]
    return "".join(block.text for block in reply.content if block.type == "text")


async def with_agents_sdk(question, chat, stream):
    agent = agents.Agent(name="a", instructions=SYSTEM, tools=[agents.function_tool(shout)])
    async with openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key) as client:
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
        if not stream:
            return (await agents.Runner.run(agent, question, run_config=config)).final_output
        result = agents.Runner.run_streamed(agent, question, run_config=config)
        async for _ in result.stream_events():
            pass
    return result.final_output


async def with_langgraph(question, chat, stream):
    model = ChatOpenAI(model="gpt", base_url=chat.base_url, api_key=chat.api_key, streaming=stream)

    async def think(state):
        return {"messages": [await model.bind_tools([shout]).ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([shout]))
    graph.add_edge(START, "think").add_edge("tools", "think")
    graph.add_conditional_edges("think", tools_condition)
    state = await graph.compile().ainvoke({"messages": [("system", SYSTEM), ("user", question)]})
    return state["messages"][-1].content


SDKS = {
    "openai": with_openai,
    "anthropic": with_anthropic,
    "agents": with_agents_sdk,
    "langgraph": with_langgraph,
}


async def solve(task, chat):
    """For a model that always shouts once. Its answers differ in length."""
    return len(await SDKS[task["sdk"]](task["question"], chat, task["stream"])) / MAX_TOKENS
