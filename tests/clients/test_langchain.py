SCRIPT = """
import sys
from typing import Literal
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

class Answer(BaseModel):
    unit: Literal["apples", "pears"]
    value: int = Field(ge=0, le=999)

model = ChatOpenAI(base_url=sys.argv[1], model="any")
print(repr(model.with_structured_output(Answer).invoke("Tom has 12 apples. He buys 30 more. How many has he now?")))
"""


def test_with_structured_output_gives_the_pydantic_model(server, run_client):
    assert "Answer(unit=" in run_client("agents/bin/python", "-c", SCRIPT, f"{server.url}/v1")
