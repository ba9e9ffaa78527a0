# frozen_string_literal: true

# host_gems.rb REQUEST DIR
#
# Resolves gems for the guest's Ruby, and fetches them without unpacking. `gem fetch` leaves
# dependencies out, and `gem install` chooses for the host's Ruby and runs a gem's code.
# It leaves the file has-extensions if a gem needs a compiler.

require "digest"
require "json"
require "rubygems/package"
require "rubygems/remote_fetcher"
require "rubygems/resolver"
require "stringio"

REQUEST = JSON.parse(File.read(ARGV.fetch(0)))
DIR = ARGV.fetch(1)
WANTED = REQUEST["wanted"]["gems"].map { |name, versions| Gem::Dependency.new(name, versions) }
PLATFORMS = %w[ruby x86_64-linux x86_64-linux-gnu].freeze

# The releases that a guest can use. One that the image has needs no download, and no compiler.
class GuestSet < Gem::Resolver::Set
  def initialize
    super
    @sources = Gem::Resolver::BestSet.new
    # `prerelease=` would not reach sources that are picked later.
    @sources.pick_sets
  end

  def prerelease=(allowed)
    super
    @sources.prerelease = allowed
  end

  def errors = @sources.errors

  def find_all(request)
    version = REQUEST["provided"][request.name]
    own = version && Gem::Specification.new(request.name, version)
    return [Gem::Resolver::InstalledSpecification.new(self, own)] if own && request.match?(own)

    releases = @sources.find_all(request).select { |it| PLATFORMS.include?(it.platform.to_s) }
    stable = releases.reject { |it| it.version.prerelease? }
    stable.empty? || prerelease_wanted?(request) ? releases : stable
  end

  # The resolver has one switch for all gems, but asking for one prerelease is not asking for more.
  def prerelease_wanted?(request)
    request.dependency.prerelease? || WANTED.any? { |it| it.name == request.name && it.prerelease? }
  end
end

def resolve(set)
  set.prerelease = WANTED.any?(&:prerelease?)
  Gem::Resolver.new(WANTED, set).resolve.map(&:spec).grep_v(Gem::Resolver::InstalledSpecification)
end

# The specification is not parsed, and only its start is inflated.
def extensions?(bytes)
  Gem::Package::TarReader.new(StringIO.new(bytes)).any? do |entry|
    entry.full_name == "metadata.gz" &&
      Zlib::GzipReader.new(entry).read(4 << 20).match?(/^extensions:\s*(-|\[[^\]])/)
  end
end

def fetch(release, index)
  name = [release.name, release.version, *(release.platform.to_s unless release.platform == "ruby")]
  name = name.join("-")
  abort "#{name.inspect} is not a gem's name" unless name.match?(/\A\w[\w.-]*\z/)
  address = Gem::Uri.new("#{release.source.uri.to_s.chomp("/")}/gems/#{name}.gem")
  bytes = Gem::RemoteFetcher.fetcher.fetch_path(address.to_s)
  expected = REQUEST["wanted"]["checksums"][name]
  if expected && expected != Digest::SHA256.hexdigest(bytes)
    abort "#{name} does not match its checksum in the lock"
  end
  # The number keeps each gem after those that it depends on.
  File.binwrite(File.join(DIR, "#{index.to_s.rjust(5, "0")}-#{name}.gem"), bytes)
  File.write("has-extensions", "") if extensions?(bytes)
end

Gem.configuration
# The resolver compares what a release requires with these.
ruby = Gem::Version.new(REQUEST["ruby"])
# The oldest that tells glibc from musl. Every Ruby since 3.1.3 has it.
rubygems = [Gem.rubygems_version, Gem::Version.new("3.3.22")].max
Gem.define_singleton_method(:ruby_version) { ruby }
Gem.define_singleton_method(:rubygems_version) { rubygems }

begin
  set = GuestSet.new
  resolve(set).each_with_index { |release, index| fetch(release, index) }
rescue Gem::Exception => e
  faults = [e, *set&.errors&.grep(Gem::SourceFetchProblem)&.map(&:error)]
  fault = faults.grep(Gem::RemoteFetcher::FetchError).first
  abort fault ? "cannot reach a gem source: #{fault.message}" : e.message
end
