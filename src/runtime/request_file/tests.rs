use super::entries::MOST_LINE_BYTES;
use super::*;
use crate::Token;
use crate::runtime::{Prompt, SamplingOptions};
use crate::text::Chat;

fn read(file: &[u8]) -> io::Result<Vec<RequestLine>> {
    let mut defaults = Request::new(Prompt::Tokens(vec![]));
    defaults.sampling.seed = Some(1);
    RequestFile::new(file, defaults).collect()
}

fn requests(file: &str) -> Vec<Request> {
    read(file.as_bytes()).unwrap().into_iter().map(|line| line.request.unwrap()).collect()
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = requests("{\"prompt\":\"a\"}\n{\"prompt\":\"b\"}\n");
    assert_eq!(clean[1].prompt, Prompt::Text("b".into()));
    assert_ne!(clean[0].sampling.seed, clean[1].sampling.seed);
    assert_eq!(requests("\u{feff}{\"prompt\":\"a\"}\r\n\r\n \t\n  {\"prompt\":\"b\"}"), clean);
    assert_eq!(
        requests("\u{feff}\n{\"prompt\":\"a\"}\n{\"url\":\"/v1/completions\",\"body\":{\"prompt\":\"b\"}}\n\n"),
        clean
    );
}

#[test]
fn a_bad_line_costs_only_itself() {
    let long = vec![b'x'; MOST_LINE_BYTES + 5];
    let file = [b"{\"prompt\n\n\xff\n{\"custom_id\":\"c\",\"body\":1}\n", &long[..], b"\n{\"prompt\":\"a\"}"].concat();
    let lines = read(&file).unwrap();
    let found: Vec<_> = lines.iter().map(|line| (line.index, line.line, line.request.is_ok())).collect();
    assert_eq!(found, [(0, 1, false), (1, 3, false), (2, 4, false), (3, 5, false), (4, 6, true)]);
    assert_eq!(lines[2].custom_id, Some("c".into()));
}

#[test]
fn a_torn_first_line_is_told_from_a_request_that_spans_lines() {
    let found =
        |file: &str| Vec::from_iter(read(file.as_bytes()).unwrap().iter().map(|it| (it.line, it.request.is_ok())));
    for torn in [r#"{"prompt": "a","#, r#"{"messages": ["#] {
        assert_eq!(found(&format!("{torn}\n{{\"prompt\":\"b\"}}")), [(1, false), (2, true)]);
        let good = "\n{\"prompt\":\"b\"}\r\n".repeat(3);
        assert_eq!(found(&format!("{torn}\n{good}")), [(1, false), (3, true), (5, true), (7, true)]);
    }
    assert_eq!(found("{\"messages\": [\n{\"role\":\"user\",\"content\":\"a\"}\n]}"), [(1, true)]);
}

#[test]
fn a_files_enable_thinking_joins_a_requests_own_template_arguments() {
    let request = json!({"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": {"tone": 1}});
    let file = json!({"enable_thinking": true, "requests": [request]});
    let Prompt::Chat(chat) = requests(&file.to_string()).remove(0).prompt else { panic!("not a chat") };
    assert_eq!(json!(chat.template_kwargs), json!({"tone": 1, "enable_thinking": true}));
}

#[test]
fn a_file_of_the_wrong_kind_is_refused_once_with_the_cure() {
    for (file, named) in [
        (&b"\xff\xfe{\0}\0\n\0"[..], "UTF-16"),
        (b"\n[\n{\"prompt\":\"a\"},\n]\n", "line 4"),
        (b"[\n\n{\"prompt\":\"\xe9\"}]", "line 3 is not UTF-8"),
        (b"{\"requests\": {}}", "`requests` must be a list"),
        (b"{\"requests\": []}\n{\"prompt\":\"a\"}", "only one"),
        (b"{\"requests\": [], \"available_lora_weights\": [1]}", "`available_lora_weights`"),
    ] {
        let error = read(file).unwrap_err().to_string();
        assert!(error.contains(named), "{error}");
    }
}

#[test]
fn nothing_beside_a_body_is_dropped_silently() {
    for (beside, named) in [(r#""max_tokens":1"#, "max_tokens"), (r#""url":"/v1/embeddings""#, "`url`")] {
        let mut lines = read(format!(r#"{{"method":"POST",{beside},"body":{{"prompt":"a"}}}}"#).as_bytes()).unwrap();
        assert!(lines.remove(0).request.unwrap_err().to_string().contains(named));
    }
}

#[test]
fn an_array_or_indented_objects_read_like_lines() {
    let bodies = [json!({"prompt": "a"}), json!({"prompt": [1, 2]})];
    let clean = requests(&format!("{}\n{}", bodies[0], bodies[1]));
    let indented = format!("\u{feff}\n{:#}\n", json!(bodies)).replace('\n', "\r\n");
    for (file, lines) in [
        (json!(bodies).to_string(), [1, 1]),
        (indented, [3, 6]),
        (format!("{:#}\n{:#}\n", bodies[0], bodies[1]), [1, 4]),
    ] {
        assert_eq!(requests(&file), clean);
        assert!(read(file.as_bytes()).unwrap().iter().map(|request| request.line).eq(lines));
        assert_eq!(RequestFileSummary::of(file.as_bytes()).unwrap().requests, 2);
    }
}

#[test]
fn an_edge_llm_file_keeps_its_meaning() {
    let ask = json!([{"role": "user", "content": "a"}]);
    let file = json!({
        "batch_size": 2, "top_k": 7, "num_logprobs": 2, "logit_bias": {"1": -9}, "sampling_seed": 5,
        "available_lora_weights": {"sql": "a/sql", "fr": "a/fr/adapter_model.safetensors"},
        "requests": [
            {"messages": ask, "lora_name": null},
            {"messages": ask, "lora_name": "fr", "stop": "x", "logit_bias": {"2": 1}, "num_logprobs": 3,
             "save_system_prompt_kv_cache": true, "disable_spec_decode": true},
        ],
    });
    let template_kwargs = Map::from_iter([("enable_thinking".into(), false.into())]);
    let sampling = |index, logprobs, bias| SamplingOptions {
        temperature: Some(1.0),
        top_k: Some(7),
        top_p: Some(0.8),
        seed: Some(derive_seed(5, index)),
        logprobs: Some(logprobs),
        logit_bias: vec![bias],
        ..Default::default()
    };
    let plain = Request {
        sampling: sampling(0, 2, (Token(1), -9.0)),
        max_tokens: Some(256),
        ..Request::new(Prompt::Chat(Chat { template_kwargs, ..Chat::from_prompt(None, "a") }))
    };
    let tuned = Request {
        sampling: sampling(1, 3, (Token(2), 1.0)),
        stop: vec!["x".into()],
        adapter: Some("fr".into()),
        save_system_prompt_kv_cache: true,
        disable_speculation: true,
        ..plain.clone()
    };
    let adapters = BTreeMap::from([("fr".into(), "a/fr/.".into()), ("sql".into(), "a/sql".into())]);
    let expected = RequestFileSummary { requests: 2, adapters };
    for file in [format!("{file}"), format!("{file:#}"), format!("{file}").replace(",\"", ",\n\"")] {
        assert_eq!(requests(&file), [plain.clone(), tuned.clone()]);
        assert_eq!(RequestFileSummary::of(file.as_bytes()).unwrap(), expected);
    }

    let messages = json!([{"role": "system", "content": "a"}, {"role": "user", "content": [{"text": "b"}]}]);
    let raw =
        json!({"apply_chat_template": false, "add_generation_prompt": true, "requests": [{"messages": messages}]});
    assert_eq!(requests(&raw.to_string())[0].prompt, Prompt::Text("ab".into()));
}

#[test]
fn model_names_an_adapter_or_the_model_once_there_are_adapters() {
    let adapter = |model: Value, adapters: &[String]| {
        let line = json!({"prompt": "a", "model": model}).to_string();
        let defaults = Request { adapter: Some("default".into()), ..Request::new(Prompt::Tokens(vec![])) };
        let mut file = RequestFile::new(line.as_bytes(), defaults).with_adapters("org/base/", adapters);
        file.next().unwrap().unwrap().request.map(|request| request.adapter.unwrap_or_default()).ok()
    };
    let models = [json!("sql"), json!("base"), json!("org/base"), json!(null), json!("sq1")];
    let expected = [Some("sql"), Some(""), Some(""), Some("default"), None];
    assert_eq!(models.map(|model| adapter(model, &["sql".into()])), expected.map(|name| name.map(String::from)));
    assert_eq!(adapter(json!("any"), &[]).unwrap(), "default");
}

#[test]
fn image_files_are_read_only_where_the_caller_allows_it() {
    let line = json!({"messages": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]}).to_string();
    assert!(read(line.as_bytes()).unwrap()[0].request.is_err());
    let file = RequestFile::new(line.as_bytes(), Request::new(Prompt::Tokens(vec![])));
    let line = file.with_local_images(|path| Ok(path.as_os_str().as_encoded_bytes().into())).next().unwrap().unwrap();
    assert_eq!(line.request.unwrap().images, [b"a.png"[..].into()]);
}
