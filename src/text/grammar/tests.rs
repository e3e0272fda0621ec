use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde::Deserialize;
use serde_json::json;

use super::*;
use crate::text::tests::{hello, load, load_kind_with, template};

/// More than any of the tokenizers has.
const VOCAB: usize = 416;

struct Model {
    tokenizer: Arc<Tokenizer>,
    grammars: Grammars,
    ends: [Token; 2],
}

impl Model {
    fn new(tokenizer: Arc<Tokenizer>) -> Self {
        let ends = ["</s>", "<|start|>"].map(|name| tokenizer.token(name).unwrap());
        Self { grammars: Grammars::new(tokenizer.clone(), VOCAB), tokenizer, ends }
    }

    fn with_template(kind: &str, source: &str) -> Self {
        Self::new(Arc::new(load_kind_with(kind, &[("chat_template.jinja", source)]).unwrap()))
    }

    fn follow(&self, grammar: &Grammar, chat: &Chat) -> Box<dyn Constraint> {
        self.grammars.compile_reply(grammar, &self.ends, Some(chat)).unwrap()
    }

    /// The text of a reply whose every token is drawn evenly from those allowed.
    fn babble(&self, grammar: &Grammar, chat: &Chat, rng: &mut StdRng) -> String {
        let (mut constraint, mut tokens) = (self.follow(grammar, chat), Vec::new());
        loop {
            let allowed = members(&constraint.allowed(&[]));
            assert!(allowed.iter().all(|&token| !self.tokenizer.token_bytes(token).is_empty()));
            assert_eq!(allowed.contains(&self.ends[0]), allowed.contains(&self.ends[1]));
            match *allowed.choose(rng).unwrap() {
                token if self.ends.contains(&token) => return self.tokenizer.decode(&tokens),
                token => (constraint.advance(token), tokens.push(token)),
            };
        }
    }

    fn accepts(&self, grammar: &Grammar, chat: &Chat, reply: &str) -> bool {
        let tokens = self.tokenizer.encode_bare(reply).unwrap();
        members(&self.follow(grammar, chat).allowed(&tokens)).contains(&self.ends[0])
    }
}

fn members(mask: &[u32]) -> Vec<Token> {
    (0..mask.len() as u32 * 32).filter(|id| mask[*id as usize / 32] >> (id % 32) & 1 == 1).map(Token).collect()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Forecast {
    city: String,
    days: Vec<u8>,
    metric: bool,
}

fn forecast_schema() -> Value {
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}},
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 5},
            "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 3},
            "metric": {"type": "boolean"},
        },
        "required": ["city", "days", "metric"],
        "additionalProperties": false,
    })
}

/// Checks `json` against that schema, and returns its flag.
fn check_forecast(json: &str) -> bool {
    let Forecast { city, days, metric } = serde_json::from_str(json).unwrap_or_else(|_| panic!("{json:?}"));
    assert!(city.chars().count() <= 5 && (1..=3).contains(&days.len()), "{json:?}");
    assert!(days.iter().all(|day| (1..=31).contains(day)), "{json:?}");
    metric
}

#[test]
fn random_answers_end_and_match_in_every_kind_of_vocabulary() {
    let mut rng = StdRng::seed_from_u64(4);
    let choices = ["sky", "sky blue", " é\"\\/\n", "日本🦀"].map(String::from);
    for kind in ["llama2", "mistral", "llama3", "qwen", "smollm2"] {
        let model = Model::new(load(kind));
        let mut answers = |grammar| (0..40).map(|_| model.babble(&grammar, &hello(), &mut rng)).collect::<Vec<_>>();
        let forecasts = answers(Grammar::JsonSchema(forecast_schema()));
        assert!((5..35).contains(&forecasts.iter().filter(|json| check_forecast(json)).count()), "{kind}");
        for text in answers(Grammar::Choice(choices.to_vec())) {
            assert!(choices.contains(&text), "{kind}: {text:?}");
        }
        for text in answers(Grammar::Regex(" ?[0-9]{2}/(the|é)".into())) {
            let (number, word) = text.strip_prefix(' ').unwrap_or(&text).split_once('/').unwrap();
            assert!(number.len() == 2 && number.parse::<u8>().is_ok() && ["the", "é"].contains(&word), "{text:?}");
        }
    }
}

#[test]
fn looking_ahead_agrees_with_advancing() {
    let model = Model::new(load("qwen"));
    let brackets = Grammar::Regex(r"\(([ab]+|WORD)\)|\[([ab]+|WORD)\]".into());
    let mut rng = StdRng::seed_from_u64(5);
    for grammar in [Grammar::JsonSchema(forecast_schema()), brackets].iter().cycle().take(16) {
        let from_scratch = |tokens: &[Token]| {
            let mut fresh = model.follow(grammar, &hello());
            for &token in tokens {
                if !members(&fresh.allowed(&[])).contains(&token) {
                    return Vec::new();
                }
                fresh.advance(token);
            }
            members(&fresh.allowed(&[]))
        };
        let (mut constraint, mut answer) = (model.follow(grammar, &hello()), Vec::new());
        while answer.len() < 12 && !answer.last().is_some_and(|token| model.ends.contains(token)) {
            for _ in 0..3 {
                let mut path = answer.clone();
                for _ in 0..2 {
                    let stray = Token(rng.random_range(0..VOCAB as u32 + 2));
                    let allowed = from_scratch(&path);
                    path.push(*allowed.choose(&mut rng).filter(|_| rng.random_ratio(5, 6)).unwrap_or(&stray));
                }
                assert_eq!(members(&constraint.allowed(&path[answer.len()..])), from_scratch(&path));
            }
            answer.push(*from_scratch(&answer).choose(&mut rng).unwrap());
            constraint.advance(answer[answer.len() - 1]);
        }
    }
}

#[test]
fn required_tool_calls_parse_and_fit_their_schemas() {
    let tool = |function| json!({"type": "function", "function": function});
    let tools = vec![tool(json!({"name": "sky", "parameters": forecast_schema()})), tool(json!({"name": "sky\"2"}))];
    let chat = Chat { tools: tools.clone(), template_kwargs: no_thinking(), ..hello() };
    let mut rng = StdRng::seed_from_u64(6);
    for (kind, name, parallel, several) in [
        ("qwen", "hermes.jinja", true, true),
        ("mistral", "hermes.jinja", false, false),
        ("llama3", "ipython.jinja", true, false),
    ] {
        let model = Model::with_template(kind, &template(name));
        let mut most = 0;
        for _ in 0..20 {
            let text = model.babble(&Grammar::ToolCalls { tools: tools.clone(), parallel }, &chat, &mut rng);
            let reply = model.tokenizer.reply_parser(&chat).parse(&text);
            assert!(reply.content.is_empty() && !reply.tool_calls.is_empty(), "{text:?}");
            for call in &reply.tool_calls {
                match &*call.name {
                    "sky" => drop(check_forecast(&call.arguments)),
                    name => assert_eq!((name, call.arguments.parse().ok()), ("sky\"2", Some(json!({})))),
                }
            }
            most = most.max(reply.tool_calls.len());
        }
        assert_eq!(most > 1, several);
    }
}

#[test]
fn a_reply_can_be_a_call_or_an_answer_that_starts_like_one() {
    let tools = vec![json!({"function": {"name": "sky", "parameters": forecast_schema()}})];
    let answer = Box::new(Grammar::JsonSchema(json!({"type": "object", "additionalProperties": {"type": "string"}})));
    let grammar = Grammar::ToolCallsOr { tools, parallel: true, answer };
    let forecast = r#"{"city": "é", "days": [1], "metric": true}"#;
    for (name, call) in [
        ("hermes.jinja", format!("<tool_call>\n{{\"name\": \"sky\", \"arguments\": {forecast}}}\n</tool_call>")),
        ("ipython.jinja", format!(r#"{{"name": "sky", "parameters": {forecast}}}"#)),
    ] {
        let model = Model::with_template("llama3", &template(name));
        let replies = [&call, r#"{"nap":"a"}"#, r#"{"name": "sky", "b": "c"}"#, &call.replace("[1]", "[0]"), forecast];
        assert_eq!(replies.map(|reply| model.accepts(&grammar, &hello(), reply)), [true, true, true, false, false]);
    }
}

#[test]
fn text_is_free_but_for_the_calls_that_it_begins() {
    let tools = vec![json!({"function": {"name": "sky", "parameters": forecast_schema()}})];
    let grammar = Grammar::TextWithToolCalls(tools);
    let forecast = r#"{"city": "é", "days": [1], "metric": true}"#;
    let hermes = format!("<tool_call>\n{{\"name\": \"sky\", \"arguments\": {forecast}}}\n</tool_call>");
    for (name, calls) in [
        ("hermes.jinja", hermes.clone()),
        ("hermes.jinja", format!("<think>\nHm.\n</think>\n\nI'll look.\n{hermes}\n{hermes} Done.")),
        ("ipython.jinja", format!(r#"{{"name": "sky", "parameters": {forecast}}}"#)),
    ] {
        let model = Model::with_template("llama3", &template(name));
        let replies = [&calls, "", " It is {é} <tool.", &calls.replace("[1]", "[0]"), &calls.replace("sky", "sea")];
        assert_eq!(replies.map(|reply| model.accepts(&grammar, &hello(), reply)), [true, true, true, false, false]);
    }
}

fn no_thinking() -> serde_json::Map<String, Value> {
    [("enable_thinking".into(), false.into())].into_iter().collect()
}

#[test]
fn reasoning_may_come_first_where_the_prompt_allows_it() {
    let grammar = Grammar::JsonSchema(json!({"type": "array"}));
    let replies = ["[1]", "<think>\nHm: [2] é.\n</think>\n\n[1]", "Hm.</think>[1]", "<think>a</think>b</think>[1]"];
    let hermes = template("hermes.jinja");
    for (source, chat, accepted) in [
        (&*hermes, hello(), [true, true, false, false]),
        (&*hermes, Chat { template_kwargs: no_thinking(), ..hello() }, [true, false, false, false]),
        ("{{ messages[0].content }}<think>\n\n", hello(), [false, true, true, false]),
        ("{{ messages[0].content }}", hello(), [true, false, false, false]),
    ] {
        let model = Model::with_template("qwen", source);
        assert_eq!(replies.map(|reply| model.accepts(&grammar, &chat, reply)), accepted);
        for (reply, _) in replies.into_iter().zip(accepted).filter(|&(_, accepted)| accepted) {
            assert_eq!(model.tokenizer.reply_parser(&chat).parse(reply).content, "[1]");
        }
    }
}

#[test]
fn white_space_in_json_is_bounded() {
    let model = Model::new(load("qwen"));
    let accepts = |json: &str| model.accepts(&Grammar::JsonSchema(json!(true)), &hello(), json);
    assert!(accepts("{\n    \"a\": [1, 2]\n}") && accepts("{\"a\":1}"));
    assert!(!accepts("[1,\n\n\n2]") && !accepts(&format!("[1,\n{}2]", " ".repeat(41))));
}

#[test]
fn a_grammar_that_cannot_be_kept_is_refused_with_the_cause() {
    let model = Model::new(load("qwen"));
    let schema = Grammar::JsonSchema;
    for (grammar, cause) in [
        (schema(json!({"$ref": "https://schemas.invalid/a.json"})), "none is fetched"),
        (schema(json!({"items": {"$ref": "other.json"}})), "none is fetched"),
        (schema(json!({"$ref": "#/$defs/missing"})), "missing"),
        (schema(json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}})), "uniqueItems"),
        (schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "Unsatisfiable"),
        (schema(json!({"const": "a".repeat(MOST_BYTES)})), "the most is"),
        (schema(json!("object")), "must be an object"),
        (Grammar::Regex("(a".into()), "unclosed group"),
        (Grammar::Regex("a?".repeat(5000)), "at most 8192"),
        (schema(json!({"anyOf": [{"pattern": "a?".repeat(5000)}]})), "at most 8192"),
        (schema(json!({"$ref": "#"})), "no answer"),
        (Grammar::Choice(Vec::new()), "empty"),
        (Grammar::ToolCalls { tools: vec![json!({"name": "f"})], parallel: false }, "template"),
    ] {
        let error = model.grammars.compile_reply(&grammar, &model.ends, None).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_failed_matcher_harms_no_other_and_the_cache_is_bounded() {
    let model = Model::new(load("qwen"));
    let choice = |text: &str| Grammar::Choice(vec![text.into()]);
    let mut broken = model.follow(&choice("sky"), &hello());
    broken.advance(model.tokenizer.token("x").unwrap());
    assert_eq!(members(&broken.allowed(&[])), []);
    assert!(model.accepts(&choice("sky"), &hello(), "sky"));
    for number in (0..2 * CACHED).map(|number| number.to_string()) {
        assert!(model.accepts(&choice(&number), &hello(), &number));
    }
    assert_eq!(model.grammars.compiled.lock().unwrap().len(), CACHED);
}
