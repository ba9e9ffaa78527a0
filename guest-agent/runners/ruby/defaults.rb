# frozen_string_literal: true

# RubyGems loads this file whenever Ruby starts.

# What a program printed must reach the host even if the program is then killed.
STDOUT.sync = true

# RubyGems lists the gems once, but `gem install` may add one while cells or a program run.
Gem.singleton_class.prepend(
  Module.new do
    def try_activate(path)
      return true if super

      installed = Dir.glob("specifications/*.gemspec", base: user_dir)
      known = Gem::Specification.stubs.map { |stub| "specifications/#{stub.full_name}.gemspec" }
      return false if (installed - known).empty?

      Gem::Specification.reset
      super
    end
  end
)

load ENV["ONCEVM_RUBY_PRELUDE"] if ENV.key?("ONCEVM_RUBY_PRELUDE")
