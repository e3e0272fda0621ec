use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;

const HERMES: Option<ToolFormat> = Some(ToolFormat::Hermes);
const LLAMA: Option<ToolFormat> = Some(ToolFormat::Llama3);

/// A reply as `reasoning|content|name(arguments)|…`.
fn parse(reasoning: Reasoning, tools: Option<ToolFormat>, text: &str) -> String {
    let Reply { reasoning, content, tool_calls } = ReplyParser::new(reasoning, tools).parse(text);
    let calls = tool_calls.into_iter().map(|call| format!("{}({})", call.name, call.arguments));
    [reasoning, content].into_iter().chain(calls).collect::<Vec<_>>().join("|")
}

#[test]
fn reasoning_is_kept_apart_only_at_the_start() {
    for (reasoning, text, expected) in [
        (Reasoning::Optional, "\n<think>\nHm, a < b.\n\nSo.\n</think>\n\n  Yes.\n", "Hm, a < b.\n\nSo.|  Yes.\n"),
        (Reasoning::Optional, "<think>\n\n</think>\n\nYes.", "|Yes."),
        (Reasoning::Optional, "<think>\nCut off </thi", "Cut off </thi|"),
        (Reasoning::Optional, " <thin> and <think>a</think>", "| <thin> and <think>a</think>"),
        (Reasoning::Optional, "<thi", "|<thi"),
        (Reasoning::Open, "Hm.<</think>Yes.</think>", "Hm.<|Yes.</think>"),
        (Reasoning::Open, "<tool_call>{\"name\":\"f\"}</tool_call>", "<tool_call>{\"name\":\"f\"}</tool_call>|"),
        (Reasoning::Absent, "<think>a</think>", "|<think>a</think>"),
    ] {
        assert_eq!(parse(reasoning, HERMES, text), expected, "{text:?}");
    }
}

#[test]
fn hermes_calls_are_found_among_text() {
    let call = |json: &str| format!("<tool_call>\n{json}\n</tool_call>");
    let sky = call(r#"{"name": "sky", "arguments": {"tag": "\"</tool_call>\\", "n": 12345678901234567890123}}"#);
    let found = r#"sky({"tag": "\"</tool_call>\\", "n": 12345678901234567890123})"#;
    let stray_quote = call(r#"{"name": "a", "arguments": {"b": "}}"#);
    for (text, expected) in [
        (format!("<think>Hm.</think>\n\n{sky}\n{sky}\n"), format!("Hm.||{found}|{found}")),
        (format!("I'll look.\n\n{sky}"), format!("|I'll look.|{found}")),
        (format!("Before {sky}after"), format!("|Before after|{found}")),
        (format!("{stray_quote}\n{sky}"), format!("|{stray_quote}|{found}")),
        (call(r#"{"arguments": "{\"a\": 1}", "name": "quoted"}"#), r#"||quoted({"a": 1})"#.into()),
        ("<tool_call>{\"name\": \"unclosed\"}\n".into(), "||unclosed({})".into()),
    ] {
        assert_eq!(parse(Reasoning::Optional, HERMES, &text), expected, "{text:?}");
    }
    assert_eq!(ReplyParser::new(Reasoning::Absent, None).parse(&sky).content, sky);
}

#[test]
fn llama_calls_are_found_at_the_start() {
    let sky = r#"{"name": "sky", "parameters": {"a": "}"}}"#;
    for (text, expected) in [
        (format!("\n\n{sky}"), r#"||sky({"a": "}"})"#.into()),
        (format!("<|python_tag|>{sky}; {sky}\nDone."), r#"|Done.|sky({"a": "}"})|sky({"a": "}"})"#.into()),
        (r#"{"type": "function", "name": "f", "parameters": {}}"#.into(), "||f({})".into()),
        (format!("For example: {sky}"), format!("|For example: {sky}")),
        (r#"{"name": "Ada"} "#.into(), r#"|{"name": "Ada"} "#.into()),
    ] {
        assert_eq!(parse(Reasoning::Absent, LLAMA, &text), expected, "{text:?}");
    }
}

#[test]
fn a_malformed_call_comes_back_as_text() {
    for json in [
        r#"{"name": "f", "arguments": {"a": }}"#,
        r#"{"name": "f", "arguments": [1]}"#,
        r#"{"name": "f", "arguments": {}, "note": "kept"}"#,
        r#"{"name": 1, "arguments": {}}"#,
        r#"{"name": "f", "arguments": {"a": "cut of"#,
        r#"["f", {}, null]"#,
    ] {
        for (tools, text) in
            [(HERMES, format!("A\n<tool_call>\n{json}\n</tool_call> B ")), (LLAMA, format!(" {json} "))]
        {
            assert_eq!(parse(Reasoning::Optional, tools, &text), format!("|{text}"));
        }
    }
}

#[test]
fn pieces_join_to_the_whole_however_the_text_is_cut() {
    let call = r#"{"name": "f", "arguments": {"é": "🦀"}}"#;
    let words = [THINK, THINK_END, CALL, "</tool_call>", PYTHON_TAG, call, call, "<", "</", "{", "}", "\"", "\\", "é"];
    let words = [&words[..], &[" ", "\n", ";"]].concat();
    let mut rng = StdRng::seed_from_u64(3);
    let mut calls = 0;
    for _ in 0..5000 {
        let text: String = (0..rng.random_range(0..9)).map(|_| *words.choose(&mut rng).unwrap()).collect();
        let reasoning = *[Reasoning::Absent, Reasoning::Optional, Reasoning::Open].choose(&mut rng).unwrap();
        let mut parser = ReplyParser::new(reasoning, *[None, HERMES, LLAMA].choose(&mut rng).unwrap());
        let (whole, mut joined) = (parser.clone().parse(&text), Reply::default());
        for piece in text.split_inclusive(|_| rng.random_ratio(1, 4)) {
            joined.extend(parser.push(piece));
        }
        joined.extend(parser.finish());
        assert_eq!(joined, whole, "{text:?}");
        if reasoning == Reasoning::Absent && whole.tool_calls.is_empty() {
            assert_eq!(whole.content, text);
        }
        calls += whole.tool_calls.len();
    }
    assert!(calls > 100);
}

#[test]
fn text_streams_without_waiting_for_the_end() {
    let mut parser = ReplyParser::new(Reasoning::Optional, HERMES);
    assert_eq!(parser.push("<think>\nHm \n</th"), [ReplyPart::Reasoning("Hm".into())]);
    assert_eq!(parser.push("ink>\n\nSo <t"), [ReplyPart::Content("So".into())]);
    assert_eq!(parser.push("d>"), [ReplyPart::Content(" <td>".into())]);
}
