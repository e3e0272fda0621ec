use serde_json::json;

use super::*;
use crate::text::Grammar;

fn read(body: Value) -> Result<Request, String> {
    let sampling = SamplingOptions { temperature: Some(0.5), top_k: Some(7), ..Default::default() };
    let defaults = Request { sampling, max_tokens: Some(9), ..Request::new(Prompt::Tokens(vec![])) };
    Request::from_openai(serde_json::from_value(body).unwrap(), &defaults).map_err(|error| error.to_string())
}

#[test]
fn fields_override_defaults_and_nulls_do_not() {
    let request = read(json!({
        "model": "any", "prompt": [3, 4.0], "top_k": -1.0, "temperature": null, "seed": -1, "stop": "x", "n": 1,
        "logit_bias": {"12": -100}, "logprobs": true, "top_logprobs": 3, "suffix": null,
    }))
    .unwrap();
    let sampling = SamplingOptions {
        temperature: Some(0.5),
        top_k: Some(0),
        seed: Some(u64::MAX),
        logit_bias: vec![(Token(12), -100.0)],
        logprobs: Some(3),
        ..Default::default()
    };
    let prompt = Prompt::Tokens(vec![Token(3), Token(4)]);
    assert_eq!(request, Request { sampling, max_tokens: Some(9), stop: vec!["x".into()], ..Request::new(prompt) });
}

#[test]
fn a_bad_or_unsupported_field_is_refused_by_name() {
    for (body, named) in [
        (json!({"prompt": "a", "n": 2}), "\"n\""),
        (json!({"prompt": "a", "temprature": 1}), "\"temprature\""),
        (json!({"prompt": "a", "response_format": {"type": "xml"}}), "`response_format`"),
        (json!({"prompt": "a", "guided_regex": "a", "structured_outputs": {"regex": "a"}}), "only one"),
        (json!({"prompt": "a", "structured_outputs": {"structural_tag": "a"}}), "\"structural_tag\""),
        (json!({"prompt": "a", "echo": true}), "\"echo\""),
        (json!({"messages": [], "tools": [{"type": "web_search"}]}), "tools[0]"),
        (json!({"messages": [], "tool_choice": "required"}), "needs `tools`"),
        (json!({"messages": [], "tools": [tool("a")], "tool_choice": tool("b")}), "\"b\""),
        (json!({"messages": [], "tools": [tool("a")], "parallel_tool_calls": false}), "\"parallel_tool_calls\""),
        (json!({"prompt": "a", "max_tokens": -1}), "`max_tokens`"),
        (json!({"prompt": "a", "max_tokens": 2.5}), "`max_tokens`"),
        (json!({"prompt": ["a", "b"]}), "`prompt`"),
        (json!({"prompt": "a", "messages": []}), "either"),
        (json!({}), "either"),
    ] {
        let error = read(body).unwrap_err();
        assert!(error.contains(named), "{error}");
    }
}

fn tool(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

#[test]
fn the_runtimes_own_options_are_read() {
    let request = read(json!({
        "prompt": "a", "session_id": "s", "cache_salt": "c", "bypass_cache": true, "disable_speculation": true,
        "save_system_prompt_kv_cache": true, "hidden_states": [0, 2], "skip_special_tokens": false,
        "logprobs": 1, "prompt_logprobs": 4,
    }));
    let mut expected = Request {
        session_id: Some(SessionId("s".into())),
        cache_salt: Some("c".into()),
        bypass_cache: true,
        disable_speculation: true,
        save_system_prompt_kv_cache: true,
        hidden_states: vec![0, 2],
        keep_special_tokens: true,
        prompt_logprobs: true,
        ..read(json!({"prompt": "a"})).unwrap()
    };
    expected.sampling.logprobs = Some(4);
    assert_eq!(request, Ok(expected));
    assert!(read(json!({"prompt": "a", "echo": true, "logprobs": 0})).unwrap().prompt_logprobs);
    assert_eq!(read(json!({"prompt": "a", "top_logprobs": 0})).unwrap().sampling.logprobs, None);
}

#[test]
fn formats_and_tool_choices_become_grammars() {
    let (schema, tools) = (json!({"type": "integer"}), vec![tool("a"), tool("b")]);
    let by_schema = || Some(Grammar::JsonSchema(schema.clone()));
    let calls = |tools: &[Value], parallel| Some(Grammar::ToolCalls { tools: tools.into(), parallel });
    let strict = json!({"type": "function", "function": {"name": "a", "parameters": schema, "strict": true}});
    let held = vec![strict.clone(), json!({"function": {"name": "b", "parameters": {}}})];
    for (mut body, grammar, offered) in [
        (json!({"response_format": {"type": "text"}}), None, 0),
        (json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}), by_schema(), 0),
        (json!({"guided_json": schema.to_string()}), by_schema(), 0),
        (json!({"structured_outputs": {"json": schema}}), by_schema(), 0),
        (json!({"structured_outputs": {"choice": ["x"]}}), Some(Grammar::Choice(vec!["x".into()])), 0),
        (json!({"guided_regex": "x+"}), Some(Grammar::Regex("x+".into())), 0),
        (json!({"tools": tools}), None, 2),
        (json!({"tools": [strict, tools[1]]}), Some(Grammar::TextWithToolCalls(held)), 2),
        (json!({"tools": tools, "tool_choice": "none"}), None, 0),
        (json!({"tools": tools, "tool_choice": "required"}), calls(&tools, true), 2),
        (json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false}), calls(&tools, false), 2),
        (json!({"tools": tools, "tool_choice": tool("b")}), calls(&tools[1..], false), 2),
    ] {
        body["messages"] = json!([]);
        let request = read(body.clone()).unwrap();
        assert_eq!(request.grammar, grammar, "{body}");
        assert!(matches!(request.prompt, Prompt::Chat(chat) if chat.tools.len() == offered), "{body}");
    }
}

#[test]
fn images_come_only_from_data_urls() {
    let with = |url: &str| {
        let content = json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}]);
        read(json!({"messages": [{"role": "user", "content": content}]}))
    };
    let request = with("data:image/png;base64,aGVs\r\nbG8").unwrap();
    assert_eq!(request.images, [b"hello"[..].into()]);
    let Prompt::Chat(chat) = request.prompt else { panic!() };
    assert_eq!(chat.messages[0]["content"], json!([{"type": "image"}, {"type": "text", "text": "?"}]));

    for (url, said) in [
        ("https://example.invalid/a.png;base64,aGk=", "never fetched"),
        ("file:///a.png", "never fetched"),
        ("data:image/png;base64,!", "not valid base64"),
    ] {
        assert!(with(url).unwrap_err().contains(said), "{url}");
    }
}
