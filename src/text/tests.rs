//! Expected values come from transformers, through `scripts/make_text_fixtures.py`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::detokenizer::Piece;
use super::*;
use crate::Token;

const KINDS: [&str; 6] = ["llama2", "mistral", "llama3", "qwen", "smollm2", "wordlevel"];

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/text").join(path)
}

fn read<T: DeserializeOwned>(path: &str) -> T {
    serde_json::from_slice(&fs::read(fixture(path)).unwrap()).unwrap()
}

pub(super) fn template(name: &str) -> String {
    fs::read_to_string(fixture("templates").join(name)).unwrap()
}

pub(super) fn load(kind: &str) -> Arc<Tokenizer> {
    Arc::new(Tokenizer::from_folder(fixture(kind)).unwrap())
}

fn load_with(files: &[(&str, &str)]) -> Result<Tokenizer, TextError> {
    load_kind_with("llama3", files)
}

/// A tokenizer with `files` added to its folder or replacing its own.
pub(super) fn load_kind_with(kind: &str, files: &[(&str, &str)]) -> Result<Tokenizer, TextError> {
    let folder = tempfile::tempdir().unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(fixture(kind).join(name), folder.path().join(name)).unwrap();
    }
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    Tokenizer::from_folder(folder.path())
}

pub(super) fn hello() -> Chat {
    Chat::from_prompt(None, "Hello")
}

/// The piece for each token up to a stop, then the rest; and whether there was a stop.
fn stream(mut detokenizer: Detokenizer, tokens: &[Token]) -> (Vec<String>, bool) {
    let (mut pieces, mut stopped) = (Vec::new(), false);
    for &token in tokens {
        let piece = detokenizer.push(token);
        assert!(!stopped || piece == Piece { text: "", stopped });
        pieces.extend((!stopped).then(|| piece.text.to_owned()));
        stopped = piece.stopped;
    }
    pieces.push(detokenizer.finish());
    (pieces, stopped)
}

#[test]
fn every_kind_encodes_decodes_and_streams_as_transformers() {
    #[derive(Deserialize)]
    struct Case {
        prompt: String,
        ids: Vec<Token>,
        text: String,
    }
    for kind in KINDS {
        let tokenizer = load(kind);
        for Case { prompt, ids, text } in read::<Vec<Case>>(&format!("{kind}/expected.json")) {
            assert_eq!(tokenizer.encode(&prompt).unwrap(), ids, "{kind}: {prompt:?}");
            assert_eq!(tokenizer.decode(&ids), text, "{kind}");
            // Cut anywhere, even inside a character, a prompt and its completion join to the whole text.
            for cut in 0..ids.len() {
                let (prompt, answer) = ids.split_at(cut);
                let (pieces, _) = stream(Detokenizer::new(tokenizer.clone(), prompt, &[]), answer);
                let before = tokenizer.decode(prompt);
                assert_eq!(before.trim_end_matches('\u{fffd}').to_owned() + &pieces.concat(), text, "{kind} at {cut}");
            }
        }
    }
}

#[test]
fn ids_that_the_tokenizer_lacks_decode_to_nothing() {
    for kind in KINDS {
        let tokenizer = load(kind);
        let tokens = tokenizer.encode("Hello sky").unwrap();
        let padded: Vec<_> = tokens.iter().flat_map(|&token| [Token(400), token, Token(u32::MAX)]).collect();
        assert_eq!(tokenizer.decode(&padded), "Hello sky", "{kind}");
    }
}

#[test]
fn invalid_bytes_stream_at_once() {
    let tokenizer = load("mistral");
    let byte = |byte: u8| tokenizer.token(&format!("<0x{byte:02X}>")).unwrap();
    let mut rng = StdRng::seed_from_u64(1);
    let bytes: Vec<u8> = (0..20_000).map(|_| rng.random_range(0x70..=0xff)).collect();
    let tokens: Vec<Token> = bytes.iter().copied().map(byte).collect();
    let (pieces, _) = stream(Detokenizer::new(tokenizer.clone(), &[], &[]), &tokens);
    assert_eq!(pieces.concat(), String::from_utf8_lossy(&bytes));
    assert!(pieces.windows(4).all(|four| !four.concat().is_empty()));
}

#[test]
fn a_stop_string_over_several_tokens_is_never_streamed() {
    let tokenizer = load("wordlevel");
    let run = |text: &str, stops: &[&str], min_tokens| {
        let stops: Vec<String> = stops.iter().map(|&stop| stop.into()).collect();
        let detokenizer = Detokenizer::new(tokenizer.clone(), &[], &stops).with_min_tokens(min_tokens);
        let (pieces, stopped) = stream(detokenizer, &tokenizer.encode(text).unwrap());
        (pieces.join("|"), stopped)
    };
    assert_eq!(run("sky END OF the sea", &["END OF the", ""], 0), ("sky| |||".into(), true));
    assert_eq!(run("sky END OF sea END", &["END OF the"], 0), ("sky| ||END OF sea| |END".into(), false));
    assert_eq!(run("sky END OF", &["OF", "D OF"], 0), ("sky| EN||".into(), true));
    assert_eq!(run("END sky END sea", &["END"], 1), ("END| sky| |".into(), true));
    assert_eq!(run("END sky END sea", &["END"], 3), ("END| sky| END| sea|".into(), false));
}

#[test]
fn stop_strings_agree_with_a_plain_search() {
    let tokenizer = load("qwen");
    let mut rng = StdRng::seed_from_u64(2);
    for _ in 0..2000 {
        let mut words = |most| -> String {
            let count = rng.random_range(1..=most);
            (0..count).map(|_| *["e", "t", " the", "é", "🦀", "h"].choose(&mut rng).unwrap()).collect()
        };
        let (text, stops) = (words(30), [words(3), words(5), words(5)]);
        let tokens = tokenizer.encode(&text).unwrap();
        let cut = (1..=tokens.len()).find_map(|len| {
            let so_far = tokenizer.decode(&tokens[..len]);
            stops.iter().filter_map(|stop| so_far.find(stop)).min()
        });
        let (pieces, stopped) = stream(Detokenizer::new(tokenizer.clone(), &[], &stops), &tokens);
        assert_eq!((&*pieces.concat(), stopped), (&text[..cut.unwrap_or(text.len())], cut.is_some()), "{stops:?}");
    }
}

#[test]
fn templates_render_as_in_transformers() {
    for case in read::<Vec<Value>>("chats.json") {
        let name = case["template"].as_str().unwrap();
        let source = template(name);
        let chat = Chat::deserialize(&case["chat"]).unwrap();
        let saved_on_windows = format!("\u{feff}{}", source.replace('\n', "\r\n"));
        for source in [source, saved_on_windows] {
            let tokenizer = load_with(&[("chat_template.jinja", &source)]).unwrap();
            if let Some(error) = case["error"].as_str() {
                assert!(tokenizer.encode_chat(&chat).unwrap_err().to_string().contains(error));
            } else {
                assert_eq!(tokenizer.render_chat(&chat).unwrap(), case["text"].as_str().unwrap(), "{name}");
                assert_eq!(json!(tokenizer.encode_chat(&chat).unwrap()), case["ids"], "{name}");
            }
        }
    }
}

#[test]
fn a_chat_has_one_bos_when_template_and_tokenizer_both_add_it() {
    let tokenizer = load_with(&[("chat_template.jinja", "{{ bos_token }}{{ messages[0].content }}")]).unwrap();
    let tokens = tokenizer.encode_chat(&hello()).unwrap();
    assert_eq!(tokens, [vec![tokenizer.token("<s>").unwrap()], tokenizer.encode_bare("Hello").unwrap()].concat());
    assert_eq!(tokens, tokenizer.encode("Hello").unwrap());
}

#[test]
fn the_template_is_found_wherever_it_is_saved() {
    let list = r#"{"chat_template": [{"name": "tool_use", "template": "tools"}, {"name": "rag", "template": "{%"},
                                     {"name": "default", "template": "list"}]}"#;
    let files = [
        ("tokenizer_config.json", list),
        ("chat_template.json", r#"{"chat_template": "json"}"#),
        ("chat_template.jinja", "jinja\n"),
        ("additional_chat_templates/tool_use.jinja", "tool file"),
    ];
    let expected = [["list", "tools"], ["json", "json"], ["jinja", "jinja"], ["jinja", "tool file"]];
    for (last, expected) in expected.into_iter().enumerate() {
        let tokenizer = load_with(&files[..=last]).unwrap();
        let chats = [hello(), Chat { tools: vec![json!({})], ..hello() }];
        assert_eq!(chats.map(|chat| tokenizer.render_chat(&chat).unwrap()), expected);
    }
}

#[test]
fn tokens_declared_beside_the_tokenizer_count() {
    let config = r#"{"chat_template": "{{ bos_token }}{{ eos_token }}{{ pad_token }}", "pad_token": null,
                     "eos_token": "</s>", "added_tokens_decoder": {"309": {"content": "<new>", "special": true}}}"#;
    let map = r#"{"bos_token": {"content": "<s>"}, "eos_token": "<unk>"}"#;
    let tokenizer = load_with(&[("tokenizer_config.json", config), ("special_tokens_map.json", map)]).unwrap();
    assert_eq!(tokenizer.render_chat(&hello()).unwrap(), "<s></s>");
    assert_eq!(tokenizer.encode_bare("<new>").unwrap(), [Token(309)]);
    assert_eq!((&*tokenizer.decode(&[Token(309)]), tokenizer.token_bytes(Token(309))), ("", &b"<new>"[..]));
}

#[test]
fn without_a_working_template_only_chats_fail() {
    for files in [&[][..], &[("chat_template.jinja", "{% if %}")], &[("chat_template.json", "{")]] {
        let tokenizer = load_with(files).unwrap();
        assert_eq!(tokenizer.decode(&tokenizer.encode("Hello").unwrap()), "Hello");
        assert!(tokenizer.encode_chat(&hello()).unwrap_err().to_string().contains("--raw"));
    }
}

#[test]
fn a_missing_or_damaged_tokenizer_is_named() {
    assert!(matches!(Tokenizer::from_folder(fixture("templates")), Err(TextError::NoTokenizer(_))));
    for file in [("tokenizer.json", "{\"model\":"), ("tokenizer.json", "{}"), ("tokenizer_config.json", "[]")] {
        assert!(load_with(&[file]).err().unwrap().to_string().contains(file.0));
    }
}

#[test]
fn openai_messages_are_reshaped_or_refused() {
    let tokenizer = load_with(&[("chat_template.jinja", "{{ messages[0] | tojson }}")]).unwrap();
    let render = |message| tokenizer.render_chat(&Chat::new(vec![message])).map_err(|error| error.to_string());
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    assert_eq!(
        render(json!({"role": "user", "content": parts, "tool_calls": []})).unwrap(),
        r#"{"role": "user", "content": "a\nb"}"#
    );
    assert_eq!(
        render(json!({"role": "assistant", "content": null, "tool_calls": [{"function": {"arguments": "{\"a\":1}"}}]}))
            .unwrap(),
        r#"{"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": {"a": 1}}}]}"#
    );
    for (message, complaint) in [
        (json!({"role": "user", "content": [{"type": "image_url"}]}), "\"image_url\""),
        (json!({"role": "user", "content": [{"type": "text"}]}), "`text`"),
        (json!({"role": "user", "content": 1}), "`content`"),
        (json!({"content": "a"}), "`role`"),
        (json!({"role": "USER", "content": "a"}), "the role \"USER\""),
        (json!({"role": "human", "content": "a"}), "the role \"human\""),
        (json!({"role": "", "content": "a"}), "the role \"\""),
        (json!("a"), "messages[0]"),
    ] {
        assert!(render(message).unwrap_err().contains(complaint));
    }
    assert!(matches!(tokenizer.render_chat(&Chat::new(Vec::new())), Err(TextError::InvalidChat(_))));
}

#[test]
fn a_role_that_the_template_names_is_taken() {
    let source = "{% if messages[0].role == 'critic' %}{{ messages[0].content }}{% endif %}";
    let tokenizer = load_with(&[("chat_template.jinja", source)]).unwrap();
    assert_eq!(tokenizer.render_chat(&Chat::new(vec![json!({"role": "critic", "content": "a"})])).unwrap(), "a");
}

#[test]
fn an_absurd_token_id_is_refused() {
    for place in ["/model/vocab/a", "/added_tokens/0/id"] {
        let mut spec: Value = read("llama3/tokenizer.json");
        *spec.pointer_mut(place).unwrap() = 4_000_000_000u32.into();
        let error = load_with(&[("tokenizer.json", &spec.to_string())]).err().unwrap().to_string();
        assert!(error.contains("token id 4000000000"), "{error}");
    }
}

#[test]
fn merges_saved_as_strings_are_the_same_merges() {
    let mut spec: Value = read("llama3/tokenizer.json");
    spec["model"]["ignore_merges"] = false.into();
    let encode = |spec: &Value| {
        load_with(&[("tokenizer.json", &format!("{spec:#}"))]).unwrap().encode("Hello, the sky is blue").unwrap()
    };
    let expected = encode(&spec);
    for merge in spec["model"]["merges"].as_array_mut().unwrap() {
        *merge = <Vec<String>>::deserialize(&*merge).unwrap().join(" ").into();
    }
    assert!(expected.len() < 12 && encode(&spec) == expected);
}

#[test]
fn special_tokens_show_if_asked_for_and_a_replys_tags_always() {
    let config = r#"{"chat_template": "<tool_call>", "additional_special_tokens": ["<tool_call>", "<think>"]}"#;
    let tokenizer = Arc::new(load_with(&[("tokenizer_config.json", config)]).unwrap());
    let text = "<s>sky<think><tool_call>é</s>";
    let tokens = tokenizer.encode_bare(text).unwrap();
    for (shown, expected) in [(true, text), (false, "sky<tool_call>é")] {
        let detokenizer = Detokenizer::new(tokenizer.clone(), &[], &[]).with_special_tokens(shown);
        assert_eq!(stream(detokenizer, &tokens).0.concat(), expected);
    }
    assert_eq!(tokenizer.decode_with_special_tokens(&tokens), text);
}

#[test]
fn content_takes_the_shape_that_the_template_reads() {
    let parts =
        "{% for part in messages[0].content %}[{{ part.text if part.type == 'text' else part.type }}]{% endfor %}";
    let either = format!(
        "{{% if messages[0].content is string %}}{{{{ messages[0].content }}}}{{% else %}}{parts}{{% endif %}}"
    );
    let text = |text| json!({"type": "text", "text": text});
    let contents = [json!("a"), json!([text("a"), text("b")]), json!([{"type": "image"}, text("a")])];
    for (source, expected) in [
        (parts, ["[a]", "[a][b]", "[image][a]"]),
        (&either, ["a", "[a][b]", "[image][a]"]),
        ("{{ messages[0].content }}", ["a", "a\nb", "only text"]),
        ("{{ '' + messages[0].content }}", ["a", "a\nb", "only text"]),
    ] {
        let tokenizer = load_with(&[("chat_template.jinja", source)]).unwrap();
        for (content, expected) in contents.iter().zip(expected) {
            match tokenizer.render_chat(&Chat::new(vec![json!({"role": "user", "content": content})])) {
                Ok(text) => assert_eq!(text, expected),
                Err(error) => assert!(error.to_string().ends_with(expected), "{error}"),
            }
        }
    }
}

#[test]
fn a_reply_that_is_sent_back_renders_as_the_model_wrote_it() {
    for (name, written) in [
        (
            "hermes.jinja",
            "<think>\nHm.\n</think>\n\n<tool_call>\n{\"name\": \"sky\", \"arguments\": {\"a\": \"é\"}}\n</tool_call>",
        ),
        ("ipython.jinja", r#"{"name": "sky", "parameters": {"a": "é"}}"#),
    ] {
        let tokenizer = load_with(&[("chat_template.jinja", &template(name))]).unwrap();
        let mut chat = Chat { tools: vec![json!({"function": {"name": "sky"}})], ..hello() };
        let before = tokenizer.render_chat(&chat).unwrap();
        let Reply { reasoning, tool_calls, .. } = tokenizer.reply_parser(&chat).parse(written);
        let calls = [json!({"id": "1", "type": "function", "function": tool_calls[0]})];
        chat.messages.push(json!({"role": "assistant", "content": null, "reasoning": reasoning, "tool_calls": calls}));
        chat.messages.push(json!({"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "blue"}]}));
        let after = tokenizer.render_chat(&chat).unwrap();
        assert!(after.strip_prefix(&(before + written + "</s>")).unwrap().contains("\nblue"), "{after}");
    }
}
