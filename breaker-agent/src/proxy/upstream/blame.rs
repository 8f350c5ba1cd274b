//! This module decides how much of what went wrong with an exchange is the endpoint's fault. It is
//! handed a failure or a response, and returns an observation that is void if the client caused it.

use std::{rc::Rc, time::Duration};

use breaker_core::Observation;

use super::connection::Connection;
use crate::{
    net::{Failure, Sender},
    proxy::{body::RequestBody, http::grpc::Call},
};

/// What the client has brought to the exchange.
#[derive(Clone)]
pub struct Blame {
    /// `None` if the request has no body.
    pub body: Option<Rc<RequestBody>>,
    pub call: Option<Call>,
    /// A gRPC deadline that is at least this long gave the endpoint a fair chance to begin its
    /// answer. `None` once it has begun, since a healthy stream may run into any deadline.
    pub fair_deadline: Option<Duration>,
}

impl Blame {
    /// Says whether the client broke off its upload, or has kept the endpoint waiting for it.
    pub fn is_clients(&self) -> bool {
        self.body.as_ref().is_some_and(|body| body.blames_client())
    }

    fn had_fair_chance(&self, call: &Call) -> bool {
        self.fair_deadline.is_some_and(|fair| call.allowed >= Some(fair))
    }

    /// A gRPC client may keep its side of a stream open and quiet, which excuses nothing.
    pub fn of_response(&self, observation: Observation) -> Observation {
        let excused = match (&observation, &self.call) {
            (Observation::Fault(fault), Some(call)) => {
                call.deadline_explains(fault) && !self.had_fair_chance(call)
            }
            (Observation::Fault(_), None) => self.is_clients(),
            _ => false,
        };
        if excused { Observation::Void } else { observation }
    }

    /// An HTTP/2 connection that dies or falls silent counts once, whatever it carried.
    pub fn of_failure(&self, failure: &Failure, connection: &Connection) -> Observation {
        let observation = self.of_response(failure.observation());
        if let (Sender::Http2(_, shared), true) = (&connection.sender, failure.is_of_connection()) {
            shared.retired.set(true);
            if observation != Observation::Void && shared.blamed.replace(true) {
                return Observation::Void;
            }
        }
        observation
    }

    /// A gRPC client has cancelled its call before the answer began.
    pub fn of_cancel(&self) -> Observation {
        match &self.call {
            Some(call)
                if call.has_expired() && self.had_fair_chance(call) && !self.is_clients() =>
            {
                Failure::Timeout.observation()
            }
            _ => Observation::Void,
        }
    }
}
