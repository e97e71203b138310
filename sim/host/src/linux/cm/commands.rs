//! The commands that librdmacm writes to an event channel.

use std::net::SocketAddr;
use std::time::Duration;

use hns_core::{Errno, Result};
use hns_kernel_abi::uverbs::qp_type;
use hns_sim_protocol::FileId;
use nix::libc;
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::abi::{self, command, space};
use super::handshake::{BY_THE_PROGRAM, UNSUPPORTED_OPTION};
use super::network::{Handle, Id, Network, Stage};
use crate::linux::program::status_field;
use crate::linux::task::Task;
use crate::linux::{ENOENT, ENOSPC, ensure, read_padded};

/// Of `enum ibv_event_type`.
const COMMUNICATION_ESTABLISHED: u32 = 4;
/// `RDMA_CM_EVENT_USER` and `RDMA_CM_EVENT_INTERNAL`, which a program may queue for itself on kernels after 6.12.
const PROGRAMS_EVENTS: [u32; 2] = [18, 19];

/// Taking a port below 1024 needs `CAP_NET_BIND_SERVICE`, in the user namespace that maps every id.
fn check_may_bind(task: &Task, id: &Id, address: Option<SocketAddr>) -> Result {
    let is_capable = || {
        let mask = status_field(&task.directory(), "CapEff").unwrap_or_default();
        let ids = std::fs::read_to_string(task.directory().join("uid_map")).unwrap_or_default();
        u64::from_str_radix(&mask, 16).is_ok_and(|mask| mask & 1 << 10 != 0)
            && ids.trim_end().ends_with(&u32::MAX.to_string())
    };
    let is_low = address.is_some_and(|address| (1..1024).contains(&address.port()));
    ensure(
        id.stage != Stage::Idle || !is_low || is_capable(),
        Errno(libc::EACCES),
    )
}

/// Writes as much of a reply as the program has `room` for.
fn write(task: &Task, address: u64, room: u16, reply: &(impl IntoBytes + Immutable)) -> Result {
    let reply = reply.as_bytes();
    ensure(usize::from(room) >= size_of::<u32>(), ENOSPC)?;
    task.write(address, &reply[..reply.len().min(room.into())])
}

pub fn serve(
    network: &mut Network,
    task: &Task,
    channel: FileId,
    address: u64,
    length: u64,
) -> Result {
    const HEADER: usize = size_of::<abi::Header>();
    let bytes = task.read(
        address,
        length.min(HEADER as u64 + u64::from(u16::MAX)) as usize,
    )?;
    let header: abi::Header = read_padded(&bytes);
    let input = bytes
        .get(HEADER..HEADER + usize::from(header.input))
        .ok_or(Errno::EINVAL)?;
    let (question, request, room): (abi::Question, abi::IdAndArgument, _) =
        (read_padded(input), read_padded(input), header.output);
    let answer = question.response;
    match header.command {
        command::CREATE_ID => {
            let request: abi::CreateId = read_padded(input);
            let kind = match request.space {
                space::TCP => qp_type::RC,
                space::UDP | space::IPOIB => qp_type::UD,
                space::IB => request.qp_type,
                _ => return Err(Errno::EINVAL),
            };
            let handle = network.create(channel, request.uid, request.space, kind);
            write(task, request.response, room, &handle)
                .inspect_err(|_| _ = network.destroy(handle))
        }
        command::DESTROY_ID => {
            let handle = network.check_even_if_removed(channel, question.id)?;
            write(task, answer, room, &network.destroy(handle))
        }
        command::MIGRATE_ID => {
            let old = task.file_id(question.argument as i32).map_err(|_| ENOENT)?;
            let handle = network.check(old, question.id)?;
            write(task, answer, room, &network.migrate(handle, channel))
        }
        command::GET_EVENT => network.read_event(channel, |event| write(task, answer, room, event)),
        command::QUERY_ROUTE => {
            let handle = network.check(channel, question.id)?;
            write(task, answer, room, &network.route(handle))
        }
        command::INIT_QP_ATTR => {
            let handle = network.check(channel, question.id)?;
            let attributes = network.qp_attributes(handle, question.argument)?;
            write(task, answer, room, &attributes)
        }
        command::BIND_IP => {
            let request: abi::Bind = read_padded(input);
            let handle = network.check(channel, request.id)?;
            let address = request.address.parse()?;
            check_may_bind(task, &network[handle], address)?;
            network.bind(handle, address.ok_or(Errno::EINVAL)?)
        }
        command::RESOLVE_IP => {
            let request: abi::Resolve = read_padded(input);
            let destination = request.destination.parse()?.ok_or(Errno::EINVAL)?;
            let timeout = Duration::from_millis(request.timeout_ms.into());
            let handle = network.check(channel, request.id)?;
            let source = request.source.parse()?;
            check_may_bind(task, &network[handle], source)?;
            network.resolve(handle, source, destination, timeout)
        }
        command::RESOLVE_ROUTE => {
            network.resolve_route(network.check(channel, request.id)?, request.argument)
        }
        command::LISTEN => network.listen(network.check(channel, request.id)?, request.argument),
        command::CONNECT => {
            let request: abi::Connect = read_padded(input);
            network.connect(network.check(channel, request.id)?, request)
        }
        command::ACCEPT => {
            let abi::Accept { uid, connect } = read_padded(input);
            network.accept(network.check(channel, connect.id)?, uid, connect)
        }
        command::REJECT => {
            let abi::Reject {
                id,
                private_data,
                private_data_len,
                reason,
                ..
            } = read_padded(input);
            let reason = match reason {
                0 | BY_THE_PROGRAM => BY_THE_PROGRAM,
                UNSUPPORTED_OPTION => reason,
                _ => return Err(Errno::EINVAL),
            };
            let data = abi::Parameters {
                private_data,
                private_data_len,
                ..abi::Parameters::new_zeroed()
            };
            network.reject(network.check(channel, id)?, reason, data)
        }
        command::DISCONNECT => network.disconnect(network.check(channel, request.id)?),
        command::NOTIFY if request.argument == COMMUNICATION_ESTABLISHED => {
            network.notify(network.check(channel, request.id)?)
        }
        command::NOTIFY => Err(Errno::EINVAL),
        command::SET_OPTION => {
            let request: abi::SetOption = read_padded(input);
            let value = task.read(request.value, request.length.min(8) as usize)?;
            set_option(
                network,
                network.check(channel, request.id)?,
                &request,
                &value,
            )
        }
        command::WRITE_EVENT => {
            let abi::WriteEvent {
                id,
                kind,
                status,
                argument,
                ..
            } = read_padded(input);
            ensure(PROGRAMS_EVENTS.contains(&kind), Errno::EINVAL)?;
            let event = abi::Event {
                kind,
                status,
                ..abi::Event::new_zeroed()
            };
            network.tell(network.check(channel, id)?, event.with(&argument));
            Ok(())
        }
        number if number > command::WRITE_EVENT => Err(Errno::EINVAL),
        // Multicast, which the cards lack, and all that takes InfiniBand's own addresses.
        _ => Err(Errno::EOPNOTSUPP),
    }
}

fn set_option(
    network: &mut Network,
    handle: Handle,
    option: &abi::SetOption,
    value: &[u8],
) -> Result {
    const OF_THE_ID: u32 = 0;
    const TYPE_OF_SERVICE: u32 = 0;
    const REUSE_ADDRESS: u32 = 1;
    const ONE_FAMILY: u32 = 2;
    const ACK_TIMEOUT: u32 = 3;
    let (id, on) = (&mut network[handle], value.iter().any(|&byte| byte != 0));
    match (option.level, option.name, value) {
        (OF_THE_ID, TYPE_OF_SERVICE, &[service]) => id.type_of_service = service,
        (OF_THE_ID, ACK_TIMEOUT, &[timeout])
            if matches!(id.qp_type, qp_type::RC | qp_type::XRC_INI) =>
        {
            id.ack_timeout = Some(timeout)
        }
        (OF_THE_ID, REUSE_ADDRESS, [_, _, _, _])
            if id.stage == Stage::Idle || on && id.stage != Stage::Listening =>
        {
            id.reuses_address = on;
        }
        (OF_THE_ID, ONE_FAMILY, [_, _, _, _]) if matches!(id.stage, Stage::Idle | Stage::Bound) => {
            id.one_family = Some(on)
        }
        (OF_THE_ID, ..=ACK_TIMEOUT, _) => return Err(Errno::EINVAL),
        _ => return Err(Errno(libc::ENOSYS)),
    }
    Ok(())
}
