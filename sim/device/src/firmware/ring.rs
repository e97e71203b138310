//! The ring of command descriptors.

use hns_hw::Layout;
use hns_hw::command::{CommandData, CommandStatus, Descriptor, MailboxOp, MailboxPost, Opcode};

use super::{Command, Fault};
use crate::complaint::Outcome;
use crate::engine::Engine;
use crate::trace::describe;

#[derive(Default)]
pub(crate) struct CommandRing {
    pub base: u64,
    pub depth: u32,
    pub producer: u32,
    pub consumer: u32,
}

impl CommandRing {
    pub fn resize(&mut self, depth: u32) {
        *self = Self {
            base: self.base,
            depth,
            producer: 0,
            consumer: 0,
        };
    }

    /// Runs the commands up to the producer. Drivers spin on the consumer, so nothing is put off.
    pub fn serve(&mut self, engine: &mut Engine) -> Outcome {
        let Self {
            producer, depth, ..
        } = *self;
        while self.consumer != producer {
            require!(
                producer.max(self.consumer) < depth,
                Command,
                "command index {producer} in a ring of {depth}"
            );
            let mut chain = self.read_chain(engine)?;
            if !engine.answer(&mut chain) {
                break;
            }
            for descriptor in &chain {
                engine.write_layout(self.address(self.consumer), Descriptor::BYTES, descriptor)?;
                self.consumer = (self.consumer + 1) % depth;
            }
        }
        Ok(())
    }

    fn read_chain(&self, engine: &mut Engine) -> Outcome<Vec<Descriptor>> {
        let mut chain = Vec::new();
        let mut index = self.consumer;
        loop {
            let descriptor: Descriptor =
                engine.read_layout(self.address(index), Descriptor::BYTES)?;
            chain.push(descriptor);
            if !descriptor.is_set(Descriptor::FLAG_NEXT) {
                return Ok(chain);
            }
            index = (index + 1) % self.depth;
            require!(
                index != self.producer,
                Command,
                "{:?} runs past the producer",
                descriptor.opcode()
            );
        }
    }

    fn address(&self, index: u32) -> u64 {
        self.base
            .wrapping_add(u64::from(index) * Descriptor::BYTES as u64)
    }
}

impl Engine<'_> {
    /// Runs one command and puts the reply in its place. Returns whether there is a reply.
    fn answer(&mut self, chain: &mut [Descriptor]) -> bool {
        let opcode = chain[0].opcode();
        let mut data: Vec<CommandData> = chain.iter().map(Descriptor::data).collect();
        let post =
            matches!(opcode, Opcode::POST_MB | Opcode::SYNC_MB).then_some(MailboxPost(data[0]));
        let mut fault = None;
        if opcode != Opcode::QUERY_MB_ST {
            let mailbox = post.map(|post| MailboxOp::from_bits(post.get(MailboxPost::CMD)));
            fault = self
                .harness
                .faults
                .as_mut()
                .and_then(|hook| hook(Command { opcode, mailbox }));
            self.trace(|| describe::command(chain));
        }

        let mut succeeded = false;
        if matches!(fault, None | Some(Fault::Unanswered)) {
            let outcome = self.execute(opcode, chain[0].is_set(Descriptor::FLAG_READ), &mut data);
            succeeded = self.settle(outcome).is_some();
        }
        let answered = matches!(fault, None | Some(Fault::Refused));
        let status = match post {
            Some(post) if opcode == Opcode::POST_MB => {
                self.finish_mailbox(post, answered.then_some(succeeded));
                CommandStatus::EXEC_SUCCESS
            }
            _ if !answered => return false,
            _ if succeeded => CommandStatus::EXEC_SUCCESS,
            _ if opcode.name().is_none() => CommandStatus::NOT_EXIST,
            _ => CommandStatus::NOT_EXEC,
        };
        for (descriptor, data) in chain.iter_mut().zip(data) {
            descriptor.set_data(data);
            descriptor.set(Descriptor::RETVAL, status);
        }
        true
    }
}
