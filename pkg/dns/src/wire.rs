//! Turns packets into requests, and answers into packets that fit their transport.

use hickory_proto::{
    op::{Edns, Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode},
    rr::{DNSClass, Record, RecordType},
    serialize::binary::{BinDecodable, BinEncodable, BinEncoder},
};

/// The largest UDP message sent or asked for. It crosses any IPv6 path without fragments.
pub const UDP_PAYLOAD: u16 = 1232;
/// The largest query read, on either transport.
pub const MAX_QUERY: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub enum Transport {
    Udp,
    Tcp,
}

/// What is said in reply to a question, whoever asked and however.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub code: ResponseCode,
    pub authoritative: bool,
    /// An upstream claims to have validated the records with DNSSEC.
    pub authentic: bool,
    pub records: Vec<Record>,
    pub authorities: Vec<Record>,
    pub additionals: Vec<Record>,
}

impl Answer {
    pub fn failure(code: ResponseCode) -> Self {
        Self { code, ..Self::default() }
    }
}

impl From<Message> for Answer {
    fn from(message: Message) -> Self {
        Self {
            code: message.metadata.response_code,
            authoritative: false,
            authentic: message.metadata.authentic_data,
            records: message.answers,
            authorities: message.authorities,
            additionals: message.additionals,
        }
    }
}

/// A well-formed query with one question.
#[derive(Debug)]
pub struct Request {
    pub question: Query,
    pub dnssec_ok: bool,
    metadata: Metadata,
    edns_version: Option<u8>,
    reply_limit: u16,
}

/// A packet that is no request.
#[derive(Debug)]
pub enum Unusable {
    /// Replying could start an endless exchange with another server, or has no id to go by.
    Ignore,
    /// The bare header that says what is wrong.
    Reject(Vec<u8>),
}

impl Request {
    pub fn parse(packet: &[u8], transport: Transport) -> Result<Self, Unusable> {
        let header = Header::from_bytes(packet).map_err(|_| Unusable::Ignore)?;
        if header.message_type != MessageType::Query {
            return Err(Unusable::Ignore);
        }
        let reject = |code| {
            Message::error_msg(header.id, header.op_code, code).to_vec().map_or(Unusable::Ignore, Unusable::Reject)
        };
        if header.op_code != OpCode::Query {
            return Err(reject(ResponseCode::NotImp));
        }
        // The counts come first, so that nobody can make us decode hundreds of records.
        let counts = header.counts;
        if counts.queries != 1 || counts.answers > 0 || counts.authorities > 1 || counts.additionals > 2 {
            return Err(reject(ResponseCode::FormErr));
        }
        let mut message = Message::from_vec(packet).map_err(|_| reject(ResponseCode::FormErr))?;
        Ok(Self {
            question: message.queries.pop().ok_or_else(|| reject(ResponseCode::FormErr))?,
            dnssec_ok: message.edns.as_ref().is_some_and(|edns| edns.flags().dnssec_ok),
            metadata: message.metadata,
            edns_version: message.edns.as_ref().map(Edns::version),
            reply_limit: match transport {
                Transport::Udp => message.max_payload().min(UDP_PAYLOAD),
                Transport::Tcp => u16::MAX,
            },
        })
    }

    pub fn checking_disabled(&self) -> bool {
        self.metadata.checking_disabled
    }

    /// The code to fail with, if this asks for something that the server does not do.
    pub fn unsupported(&self) -> Option<ResponseCode> {
        if self.edns_version.is_some_and(|version| version > 0) {
            return Some(ResponseCode::BADVERS);
        }
        let transfer = matches!(self.question.query_type, RecordType::AXFR | RecordType::IXFR);
        (transfer || self.question.query_class != DNSClass::IN).then_some(ResponseCode::Refused)
    }

    /// Encodes the reply. What does not fit is left out, and flagged as truncated unless it was only additional.
    pub fn render_reply(&self, answer: Answer) -> Option<Vec<u8>> {
        let mut message = self.message(answer);
        let mut packet = encode(&message, self.reply_limit);
        if !message.additionals.is_empty() && packet.as_deref().is_some_and(is_truncated) {
            message.additionals.clear();
            packet = encode(&message, self.reply_limit);
        }
        packet.or_else(|| encode(&self.message(Answer::failure(ResponseCode::ServFail)), self.reply_limit))
    }

    fn message(&self, answer: Answer) -> Message {
        let mut message = Message::response(self.metadata.id, OpCode::Query);
        message.metadata = Metadata::response_from_request(&self.metadata);
        message.metadata.response_code = answer.code;
        message.metadata.authoritative = answer.authoritative;
        message.metadata.recursion_available = answer.code != ResponseCode::Refused;
        message.metadata.authentic_data = answer.authentic && (self.dnssec_ok || self.metadata.authentic_data);
        message.queries.push(self.question.clone());
        message.answers = answer.records;
        message.authorities = answer.authorities;
        message.additionals = answer.additionals;
        message.edns = self.edns_version.map(|_| edns(self.dnssec_ok));
        // Names compare without case, so this only changes the spelling, to the one the client chose.
        for record in message.answers.iter_mut().filter(|record| record.name == self.question.name) {
            record.name = self.question.name.clone();
        }
        message
    }
}

/// Our EDNS record. Options are never passed on: they concern one hop, and some identify the client.
pub fn edns(dnssec_ok: bool) -> Edns {
    let mut edns = Edns::new();
    edns.set_max_payload(UDP_PAYLOAD).set_dnssec_ok(dnssec_ok);
    edns
}

/// Prefixes a message with its length for TCP, in one buffer so that it leaves in one segment.
pub fn frame(packet: &[u8]) -> std::io::Result<Vec<u8>> {
    let length = u16::try_from(packet.len()).map_err(std::io::Error::other)?;
    Ok([&length.to_be_bytes(), packet].concat())
}

pub fn is_truncated(packet: &[u8]) -> bool {
    Header::from_bytes(packet).is_ok_and(|header| header.truncation)
}

fn encode(message: &Message, limit: u16) -> Option<Vec<u8>> {
    let mut packet = Vec::with_capacity(512);
    let mut encoder = BinEncoder::new(&mut packet);
    encoder.set_max_size(limit);
    message.emit(&mut encoder).ok()?;
    Some(packet)
}
