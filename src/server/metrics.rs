//! `/metrics`, for Prometheus.

use std::fmt;
use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use super::state::Shared;
use crate::runtime::{FinishReason, Metrics, RequestError, Response};

/// What the server itself counts.
#[derive(Clone, Debug)]
pub(super) struct Meters {
    responses: Family<[(&'static str, u16); 1], Counter>,
    answers: Family<[(&'static str, &'static str); 1], Counter>,
    first_token: Histogram,
    per_token: Histogram,
    whole: Histogram,
}

impl Meters {
    pub fn new() -> Self {
        // From half a millisecond to nine minutes.
        let [first_token, per_token, whole] = [(); 3].map(|()| Histogram::new(exponential_buckets(0.0005, 2.0, 21)));
        Self { responses: Family::default(), answers: Family::default(), first_token, per_token, whole }
    }

    pub fn count_response(&self, status: StatusCode) {
        self.responses.get_or_create(&[("status", status.as_u16())]).inc();
    }

    pub fn count_answer(&self, outcome: Result<&Response, &RequestError>) {
        let ending = match outcome.map(|response| response.finish_reason) {
            Ok(FinishReason::Stop) => "stop",
            Ok(FinishReason::Length) => "length",
            Err(RequestError::Cancelled) => "cancelled",
            Err(_) => "error",
        };
        self.answers.get_or_create(&[("ending", ending)]).inc();
        if let Ok(response) = outcome {
            let (first, last) = (response.time_to_first_token.as_secs_f64(), response.time_to_last_token.as_secs_f64());
            self.first_token.observe(first);
            self.whole.observe(last);
            if let tokens @ 2.. = response.token_ids.len() {
                self.per_token.observe((last - first) / (tokens - 1) as f64);
            }
        }
    }
}

#[derive(Debug)]
struct Snapshot(Meters, Option<Metrics>);

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Self(meters, runtime) = self;
        let mut write = |name: &str, help: &str, metric: &dyn EncodeMetric| {
            metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
        };
        write("http_responses", "HTTP responses, by status.", &meters.responses)?;
        write("answers", "Answers, by how they ended.", &meters.answers)?;
        write("time_to_first_token_seconds", "From submission to an answer's first token.", &meters.first_token)?;
        write("time_per_output_token_seconds", "The mean time between an answer's tokens.", &meters.per_token)?;
        write("e2e_request_latency_seconds", "From submission to an answer's last token.", &meters.whole)?;

        let sections = serde_json::to_value(runtime).map_err(|_| fmt::Error)?;
        for (section, fields) in sections.as_object().into_iter().flatten() {
            for (field, value) in fields.as_object().into_iter().flatten() {
                let (name, value) = (format!("{section}_{field}"), value.as_u64().unwrap_or_default());
                let what = format!("{section}: {field}").replace('_', " ");
                match section == "requests" || ["free_pages", "used_pages", "cached_pages"].contains(&field.as_str()) {
                    true => write(&name, &format!("{what}, now."), &ConstGauge::new(value as i64)),
                    false => write(&name, &format!("{what}, since the start."), &ConstCounter::new(value)),
                }?;
            }
        }
        Ok(())
    }
}

pub(super) async fn scrape(State(shared): State<Arc<Shared>>) -> impl IntoResponse {
    let (mut registry, mut page) = (Registry::with_prefix("rankwise"), String::new());
    let snapshot = Snapshot(shared.meters.clone(), shared.runtime.get().map(|runtime| runtime.metrics()));
    registry.register_collector(Box::new(snapshot));
    if let Some(runtime) = shared.runtime.get() {
        let strategy = Info::new([("strategy", runtime.speculative_decoding_strategy_name())]);
        registry.register("speculation", "How drafts are made", strategy);
    }
    text::encode(&mut page, &registry).expect("writing to a string cannot fail");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], page)
}
