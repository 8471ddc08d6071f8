// Where ranks meet over TCP, by the settings and the environment, and what they need to get in.

#include <cstdlib>
#include <gradwire/tcp.hpp>
#include <map>
#include <set>

#include "support/checks.hpp"

using gw::detail::MeetingPoint;
using test::check_error;

namespace {

using Environment = std::map<std::string, std::string>;

const std::string good_secret = "0123456789abcdef";

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs
MeetingPoint found_under(const Environment& environment, const std::function<MeetingPoint()>& find) {
  for (const auto& [name, value] : environment) setenv(name.c_str(), value.c_str(), 1);
  const std::shared_ptr<void> restore(nullptr, [&](void* /*nothing*/) {
    for (const auto& variable : environment) unsetenv(variable.first.c_str());
  });
  return find();
}
// NOLINTEND(concurrency-mt-unsafe)

MeetingPoint point_under(Environment environment, const gw::TcpOptions& options = {}) {
  environment.emplace("GRADWIRE_SECRET", good_secret);
  return found_under(environment, [&] { return gw::detail::secured_meeting_point(options); });
}

Environment torchrun(Environment more) {
  more.merge(Environment{{"TORCHELASTIC_RUN_ID", "none"},
                         {"RANK", "2"},
                         {"WORLD_SIZE", "4"},
                         {"MASTER_ADDR", " node1\r\n"},
                         {"MASTER_PORT", "29500"}});
  return more;
}

std::string where(const MeetingPoint& point) {
  return gw::detail::text(point.rank.value_or(-1), " of ", point.size, " at ", point.host, " ", point.port,
                          point.loopback_only ? ", loopback" : "");
}

}  // namespace

TEST_CASE("the launcher's environment says where ranks meet") {
  CHECK(point_under({}).size == 1);
  CHECK(where(point_under(torchrun({}))) == "2 of 4 at node1 30611");
  CHECK(where(point_under(torchrun({{"GRADWIRE_PORT", "1234"}}))) == "2 of 4 at node1 1234");
  CHECK(where(point_under(torchrun({{"LOCAL_WORLD_SIZE", "4"}}))) == "2 of 4 at 127.0.0.1 30611, loopback");
  CHECK(where(point_under(torchrun({{"LOCAL_WORLD_SIZE", "2"}, {"MASTER_ADDR", "localhost"}}))) ==
        "2 of 4 at localhost 30611");
  CHECK(where(point_under(
            {{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "a"}, {"MASTER_PORT", "777"}})) ==
        "1 of 2 at a 777");
  CHECK(where(point_under({{"WORLD_SIZE", "2"}, {"MASTER_ADDR", "LocalHost"}})) ==
        "-1 of 2 at LocalHost 29500, loopback");
  CHECK(where(point_under(
            {{"MPI_LOCALNRANKS", "1"}, {"PMI_SIZE", "2"}, {"PMI_RANK", "1"}, {"MASTER_ADDR", "a"}})) ==
        "1 of 2 at a 29500");
  CHECK(point_under({{"MPI_LOCALNRANKS", "2"}, {"PMI_SIZE", "2"}}).loopback_only);

  const auto under_srun = [](const char* step) {
    return point_under({{"SLURM_STEP_NUM_TASKS", "8"},
                        {"SLURM_PROCID", "5"},
                        {"SLURM_JOB_ID", "77"},
                        {"SLURM_STEP_ID", step},
                        {"SLURM_STEP_NODELIST", "gpu[03-04]"}});
  };
  CHECK(where(under_srun("0")).starts_with("5 of 8 at gpu03 2"));
  CHECK(under_srun("0").port != under_srun("1").port);
}

TEST_CASE("two torchrun jobs with neighbouring ports keep clear of each other's stores") {
  const int first = point_under(torchrun({})).port,
            second = point_under(torchrun({{"MASTER_PORT", "29501"}})).port;
  CHECK(std::set{first, second, 29500, 29501}.size() == 4);
  CHECK(point_under(torchrun({{"MASTER_PORT", "65535"}})).port < 65535);
  CHECK(point_under(torchrun({})).label != point_under(torchrun({{"MASTER_PORT", "29501"}})).label);
}

TEST_CASE("settings come before the environment, and an address has many forms") {
  CHECK(where(point_under(torchrun({}), {.address = "b:1", .rank = 1, .ranks = 9})) == "1 of 9 at b 1");
  CHECK(where(point_under(torchrun({}), {.address = "b:1"})) == "2 of 4 at b 1");
  CHECK(where(point_under({{"RANK", "1"}}, {.address = "b:1", .ranks = 2})) == "1 of 2 at b 1");
  CHECK(where(point_under({{"RANK", "1"}, {"MASTER_ADDR", "a"}}, {.ranks = 2})) == "1 of 2 at a 29500");
  const auto at = [](const char* address) {
    return where(point_under({}, {.address = address, .ranks = 2})).substr(11);
  };
  CHECK(at(" a.example:80\n") == "a.example 80");
  CHECK(at("a.example") == "a.example 29500");
  CHECK(at("[::1]:80") == "::1 80, loopback");
  CHECK(at("2001:db8::1") == "2001:db8::1 29500");
  CHECK(at("[2001:db8::1]") == "2001:db8::1 29500");
  CHECK(at("127.0.1.1:80") == "127.0.1.1 80");
  CHECK(at("127.example:80") == "127.example 80");
}

TEST_CASE("a setting of Tcp that cannot be right is named") {
  const auto refuses = [](const Environment& environment, const gw::TcpOptions& options,
                          const std::string& words) {
    check_error<gw::InvalidArgument>([&] { point_under(environment, options); }, {words});
  };
  refuses(torchrun({{"GRADWIRE_PORT", "http"}}), {}, "GRADWIRE_PORT is \"http\"");
  refuses(torchrun({{"GRADWIRE_ENCRYPT", "maybe"}}), {}, "GRADWIRE_ENCRYPT is \"maybe\"");
  refuses(torchrun({}), {.ranks = 3}, "started 4 processes");
  refuses({{"RANK", "1"}, {"WORLD_SIZE", "2"}}, {}, "MASTER_ADDR");
  refuses({}, {.address = "a:1"}, "number of ranks");
  refuses({}, {.address = "a:1", .rank = 2, .ranks = 2}, "from 0 to 1");
  refuses({}, {.address = "a:1", .ranks = 1'000'000}, "1 to 4096 ranks");
  for (const char* address : {"a:0", "a:65536", "a:", ":80", "http://a", "[::1"})
    refuses({}, {.address = address, .ranks = 2}, "address");
}

TEST_CASE("beyond loopback Tcp needs a secret, and a short one is refused anywhere") {
  for (const bool encrypt : {true, false}) {
    check_error<gw::InvalidArgument>(
        [&] {
          point_under({{"GRADWIRE_SECRET", ""}}, {.address = "a:1", .ranks = 2, .encrypt = encrypt});
        },
        {"need a secret", "openssl rand"});
  }
  CHECK(point_under({{"GRADWIRE_SECRET", ""}}, {.address = "127.0.0.1:1", .ranks = 2}).loopback_only);
  check_error<gw::InvalidArgument>(
      [] { point_under({}, {.address = "127.0.0.1:1", .ranks = 2, .secret = "fifteen letters\n"}); },
      {"too short"});
}

TEST_CASE("beyond loopback Nccl needs a token, which is never the secret") {
  const auto token_under = [](const Environment& environment) {
    return found_under(environment, gw::detail::meeting_point_with_token).token;
  };
  check_error<gw::InvalidArgument>(
      [&] {
        token_under(torchrun({{"GRADWIRE_SECRET", good_secret}}));
      },
      {"GRADWIRE_TOKEN", "--rdzv-id"});
  CHECK(token_under(torchrun({{"TORCHELASTIC_RUN_ID", "run"}})) == "run");
  CHECK(token_under(torchrun({{"GRADWIRE_TOKEN", "token\n"}})) == "token");
  CHECK(token_under(torchrun({{"LOCAL_WORLD_SIZE", "4"}})).empty());
}

TEST_CASE("the first host of a Slurm list") {
  using gw::detail::first_host;
  CHECK(first_host("a-1,b") == "a-1");
  CHECK(first_host("gpu[03-05,9]-ib,login") == "gpu03-ib");
  CHECK(first_host("r[1,2]n[07]") == "r1n07");
  CHECK(first_host("n[4") == "n4");
}
