// One process of a swarm, under one id: whom it knows, how it reaches them, and its part in the membership
// protocol. All of that goes on whether or not the program is in a call.
//
// Every process tells the others whom it has a connection to. Two that have none, as when both are behind
// NAT, talk through a member that has one to both.

#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/tcp/progress.hpp"
#include "gradwire/swarm/courier.hpp"
#include "gradwire/swarm/membership.hpp"
#include "gradwire/swarm/switchboard.hpp"

namespace gradwire::detail {

/// Each membership has so many channels of the mesh.
inline constexpr std::uint32_t channels_per_membership = 3;

/// What a member has to add to the log's record of a step.
struct StepFigures {
  std::int64_t step;
  std::vector<double> values;
};

/// Another process, as a node knows it.
struct Contact {
  Courier courier;
  std::deque<Letter> letters{};
  bool has_lost_letters = false;
  std::deque<StepFigures> figures{};
  Card card{};
  std::vector<MemberId> neighbours{};
  Seconds spoke_at{}, carried_at{};
  std::optional<Seconds> dial_at{};
  Seconds between_dials{0.25};
};

/// Apart from the first three, its members are called from within `use`.
class Node final : public MeshWarden {
 public:
  GRADWIRE_COLD Node(const SwarmSettings& settings, const WaitPolicy& wait_policy)
      : silence_(settings.silence),
        tick_(std::min(settings.silence / 8, Seconds(0.25))),
        clock_(settings.silence),
        engine_(std::make_shared<ProgressEngine>(id_)),
        protocol_(id_, static_cast<int>(silence_ / tick_),
                  [this](MemberId to, const MembershipMessage& message) { send(to, message); }) {
    engine_->use([&, this](Mesh& mesh) {
      switchboard_.emplace(settings, id_, mesh.poller(), wait_policy);
      mesh_ = &mesh;
      mesh.warden = this;
    });
  }

  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  /// Channels may outlive it, and find that they are of no use.
  GRADWIRE_COLD ~Node() override {  // NOLINT(bugprone-exception-escape): a forked child never comes here
    engine_->use([this](Mesh& mesh) {
      mesh.warden = nullptr;
      mesh.first_live_channel = UINT32_MAX;
      switchboard_.reset();
      for (const auto& [id, contact] : contacts_) mesh.forget(id);
    });
  }

  [[nodiscard]] MemberId id() const { return id_; }
  [[nodiscard]] const std::shared_ptr<ProgressEngine>& engine() const { return engine_; }

  /// Takes in what has come, and runs `action` while no other thread is at work here.
  void use(FunctionRef<void()> action) {
    engine_->use([&, this](Mesh& mesh) {
      mesh.pump();
      action();
      follow_protocol();
      mesh.flush();
    });
  }

  /// Whether the founders are still gathering. A member sets it, and an applicant hears it.
  bool founding = false;

  [[nodiscard]] MembershipProtocol& protocol() { return protocol_; }
  [[nodiscard]] Switchboard& switchboard() { return switchboard_.value(); }
  [[nodiscard]] Seconds now() const { return now_; }

  /// The latest members that it knows of, from the protocol or, for an applicant, from hearsay.
  [[nodiscard]] const Membership& roster() const {
    return protocol_.phase() == MembershipProtocol::Phase::outside ? hearsay_ : protocol_.membership();
  }

  [[nodiscard]] bool reaches(MemberId id) const { return id == id_ || is_in(reachable_, id); }
  /// Whether it is a member, and reaches enough of the others to go on.
  [[nodiscard]] bool has_quorum() const {
    return protocol_.phase() == MembershipProtocol::Phase::member &&
           protocol_.membership().is_quorum([this](MemberId member) { return reaches(member); });
  }
  [[nodiscard]] bool is_neighbour(MemberId id) const { return is_in(neighbours_, id); }
  [[nodiscard]] std::map<MemberId, Contact>& contacts() { return contacts_; }

  /// Null once letters to or from it may have been lost.
  [[nodiscard]] Contact* correspondent(MemberId id) {
    const auto found = contacts_.find(id);
    return found == contacts_.end() || found->second.has_lost_letters || !reaches(id) ? nullptr
                                                                                      : &found->second;
  }

  /// What members that have left have handed over, and nobody has taken yet.
  std::vector<Packet> bequests;
  /// Once it has packed its own, it gives no receipt for another, whose sender then tries the next heir.
  bool takes_bequests = true;

  GRADWIRE_COLD void found() {
    switchboard().set_run(draw_run_id());
    protocol_.found();
  }

  /// Hangs up on one that is no member.
  GRADWIRE_COLD void forget(MemberId id) {
    if (is_in(protocol_.membership().members, id)) return;
    mesh_->forget(id);
    contacts_.erase(id);
  }

  void send(MemberId to, const StepFigures& figures) {
    start_message(Topic::figures);
    outbox_.put(figures.step);
    outbox_.put_all(figures.values);
    post(to);
  }

  void receive(int from, std::span<const std::byte> control) override {
    inbox_.assign(control);
    Contact& contact = contact_of(from);
    const auto topic = inbox_.take<Topic>();
    if (topic == Topic::cards) return take_cards(from);
    if (topic == Topic::presence) return take_presence(contact);
    if (topic == Topic::figures)
      return contact.figures.push_back({inbox_.take<std::int64_t>(), inbox_.take_all<std::vector<double>>()});
    const auto head = inbox_.take<MembershipMessage::Head>();
    protocol_.receive(from, {head, take_membership()});
    follow_protocol();
  }

  void note_break(int peer) override {
    if (const auto found = contacts_.find(peer); found != contacts_.end())
      found->second.has_lost_letters |= found->second.courier.moved() > 0;
    if (is_in(protocol_.membership().members, peer)) protocol_.disturb();
    follow_protocol();
  }

  void tend(bool any_news) override {
    now_ = clock_.now();
    const bool ticks = now_ >= tick_at_;
    if (!any_news && !ticks) return;
    // One that calls several addresses at once may come here by more than one.
    const auto is_wanted = [this](const Hello& heard) {
      return heard.to != Hello::none || !contacts_.contains(heard.from) ||
             !mesh_->peer(heard.from).is_connected();
    };
    switchboard().advance(now_, is_wanted, [this](Handshake& call, Side side) { connect(call, side); });
    for (auto& [id, contact] : contacts_) listen_to(id, contact);
    find_routes();
    protocol_.set_reachable(reachable_);
    if (ticks) {
      tick_at_ = now_ + tick_;
      protocol_.tick();
      announce_presence();
      forget_the_gone();
    }
    for (auto& [id, contact] : contacts_) dial_if_due(id, contact);
    follow_protocol();
    mesh_->flush();
  }

 private:
  enum class Topic : std::uint8_t { membership, presence, cards, figures };

  struct NamedCard {
    std::int64_t id;
    Card card;
  };

  static MemberId draw_id() {
    std::random_device random;
    return std::uniform_int_distribution<MemberId>(1, INT32_MAX)(random);
  }

  Contact& contact_of(MemberId id) {
    if (const auto found = contacts_.find(id); found != contacts_.end()) return found->second;
    return contacts_.emplace(id, Contact{.courier{*mesh_, id}, .spoke_at = now_, .carried_at = now_})
        .first->second;
  }

  // What nodes tell each other.

  void start_message(Topic topic) {
    outbox_.assign({});
    outbox_.put(topic);
  }

  void post(MemberId to) {
    mesh_->notify(mesh_->frame_to(to, Frame::Kind::control), std::as_bytes(std::span(outbox_.bytes())));
  }

  void put(const Membership& membership) {
    outbox_.put(membership.number);
    outbox_.put(membership.committed);
    outbox_.put_all(membership.members);
    outbox_.put_all(membership.left);
  }

  Membership take_membership() {
    using Ids = std::vector<MemberId>;
    return {inbox_.take<std::uint32_t>(), inbox_.take<std::uint64_t>(), inbox_.take_all<Ids>(),
            inbox_.take_all<Ids>()};
  }

  void send(MemberId to, const MembershipMessage& message) {
    start_message(Topic::membership);
    outbox_.put(message.head);
    put(message.value);
    post(to);
  }

  /// It is the heartbeat too. Only those who are no members need to hear who is.
  void announce_presence() {
    for (const auto& [id, contact] : contacts_) {
      start_message(Topic::presence);
      outbox_.put_all(neighbours_);
      if (!is_in(protocol_.membership().members, id)) {
        put(protocol_.membership());
        outbox_.put(founding);
      }
      post(id);
    }
  }

  void take_presence(Contact& from) {
    inbox_.take_all(from.neighbours);
    if (inbox_.exhausted() || protocol_.phase() != MembershipProtocol::Phase::outside) return;
    Membership heard = take_membership();
    if (heard.number == 0 || heard.number < hearsay_.number) return;
    founding = inbox_.take<bool>() && (founding || hearsay_.number == 0);
    hearsay_ = std::move(heard);
  }

  void announce_cards() {
    std::vector<NamedCard> cards;
    for (const auto& [id, contact] : contacts_) {
      if (is_neighbour(id) || is_in(roster().members, id)) cards.push_back({id, contact.card});
    }
    start_message(Topic::cards);
    outbox_.put_all(cards);
    for (const MemberId id : neighbours_) post(id);
  }

  /// Where the sender has seen a loopback address, that process is on the sender's host.
  void take_cards(MemberId from) {
    const Address sender = contact_of(from).card.addresses[0];
    for (auto [id, card] : inbox_.take_all<std::vector<NamedCard>>()) {
      if (id == id_ || contact_of(static_cast<MemberId>(id)).card.machine != 0) continue;
      Address& seen = card.addresses[0];
      if (seen.is_loopback() && !sender.is_loopback()) seen = sender.with_port(seen.port);
      contact_of(static_cast<MemberId>(id)).card = card;
    }
  }

  // Connections.

  /// A caller knows best that the last connection is dead. After a dial, the other end has had the same
  /// choice.
  void connect(Handshake& call, Side side) {
    const Hello& heard = call.heard();
    if (side == Side::dialer && mesh_->peer(heard.from).is_connected()) return;
    Contact& contact = contact_of(heard.from);
    const Address seen = call.socket().peer_address();
    contact.card = heard.card;
    contact.card.addresses[0] = side == Side::dialer ? seen : seen.with_port(heard.card.addresses[0].port);
    contact.spoke_at = contact.carried_at = now_;
    contact.dial_at.reset();
    contact.between_dials = tick_;
    mesh_->connect(heard.from, call.take());
    has_new_connection_ = true;
  }

  /// Of each pair, one calls at once, and the other only if that has brought nothing.
  void dial_if_due(MemberId id, Contact& contact) {
    const bool is_member = is_in(roster().members, id), am_member = switchboard().is_member;
    const bool is_wanted = is_member || (am_member && reaches(id));
    if (!is_wanted || is_neighbour(id) || contact.card.machine == 0 || switchboard().is_dialing(id)) return;
    if (!contact.dial_at) contact.dial_at = now_ + Seconds(is_member && (!am_member || id < id_) ? 0 : 1);
    if (switchboard().is_greeting_any()) return;  // That may be the same process.
    if (now_ < *contact.dial_at) return;
    contact.between_dials = std::min(2 * contact.between_dials, Seconds(reaches(id) ? 60 : 1));
    contact.dial_at = now_ + contact.between_dials;
    try {
      switchboard().dial(id, switchboard().addresses_in(contact.card), now_);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is tried again when sockets are free
    }
  }

  void listen_to(MemberId id, Contact& contact) {
    Peer& peer = mesh_->peer(id);
    if (std::exchange(peer.has_carried, false)) contact.spoke_at = contact.carried_at = now_;
    if (std::exchange(peer.has_spoken, false)) contact.spoke_at = now_;
    if (now_ - contact.carried_at > silence_) mesh_->disconnect(id);
    while (std::optional<Letter> letter = contact.courier.poll()) {
      if (letter->kind != Letter::Kind::bequest) {
        contact.letters.push_back(std::move(*letter));
        continue;
      }
      if (!takes_bequests) continue;
      bequests.push_back(std::move(letter->body));
      contact.courier.send({Letter::Kind::receipt});
    }
  }

  void find_routes() {
    const std::size_t before = neighbours_.size();
    neighbours_.clear();
    reachable_.clear();
    for (const auto& [id, contact] : contacts_) {
      if (mesh_->peer(id).is_connected()) neighbours_.push_back(id);
    }
    for (auto& [id, contact] : contacts_) {
      const auto leads_there = [this, to = id](MemberId via) {
        return is_neighbour(via) && (via == to || is_in(contacts_.at(via).neighbours, to));
      };
      const std::vector<MemberId>& relays = roster().members;
      MemberId via = is_neighbour(id) ? id : mesh_->peer(id).via;
      if (const auto relay = std::ranges::find_if(relays, leads_there);
          !leads_there(via) && relay != relays.end())
        via = *relay;
      mesh_->route(id, via);
      if (leads_there(via) && now_ - contact.spoke_at <= silence_) reachable_.push_back(id);
    }
    if (!std::exchange(has_new_connection_, false) && neighbours_.size() == before) return;
    announce_presence();
    announce_cards();
  }

  void forget_the_gone() {
    for (auto entry = contacts_.begin(); entry != contacts_.end();) {
      const auto& [id, contact] = *entry++;
      if (now_ - contact.spoke_at > 2 * silence_ && !is_in(roster().members, id)) forget(MemberId{id});
    }
  }

  /// A member that has frozen has no use for its membership's channels.
  void follow_protocol() {
    const std::uint32_t number = protocol_.membership().number;
    switchboard().is_member = protocol_.phase() == MembershipProtocol::Phase::member;
    mesh_->first_live_channel = (number + (protocol_.may_vote() ? 0 : 1)) * channels_per_membership;
    if (std::exchange(announced_, number) != number) announce_presence();
  }

  MemberId id_ = draw_id();
  Seconds silence_, tick_;
  RunningClock clock_;
  Seconds now_{}, tick_at_{};
  std::shared_ptr<ProgressEngine> engine_;
  Mesh* mesh_ = nullptr;
  std::optional<Switchboard> switchboard_;
  MembershipProtocol protocol_;
  Membership hearsay_;
  std::uint32_t announced_ = 0;
  std::map<MemberId, Contact> contacts_;
  std::vector<MemberId> neighbours_, reachable_;
  bool has_new_connection_ = false;
  Packet inbox_, outbox_;  ///< They keep their memory, so that a vote allocates nothing.
};

}  // namespace gradwire::detail
