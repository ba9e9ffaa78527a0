# frozen_string_literal: true

module OncevmRunner
  # The job's gems, read and compiled before the snapshot.
  #
  # None of their code runs until the program requires it. What a gem sees as it loads, and what it
  # changes, is therefore as after a cold start. The volume is read-only, so nothing goes stale.
  module Precompile
    PACKAGES = "/opt/packages/"
    # Compiled code takes several times as much of the guest's memory.
    MAX_SOURCE_BYTES = 6 << 20
    # A library that this misses is only slower to load.
    REQUIRE = %r{^\s*require(_relative)?[ (]+["']([\w./-]+)["']}

    class << self
      def run(names)
        @files = {}
        @settings = settings
        compile_all(gem_files(names))
        # Ruby asks this method for each file that it is about to parse.
        def CODE.load_iseq(path) = (Precompile.take(path) if Ractor.current == Ractor.main)
      end

      def take(path)
        code = @files.delete(path)
        code if code && settings == @settings && !(defined?(Coverage) && Coverage.running?)
      end

      private

      # The settings that affect the parser and the compiler.
      def settings = [$VERBOSE, Warning[:deprecated], CODE.compile_option]

      # Those of the gems that the job named come first. RubyGems keeps the specifications.
      def gem_files(names)
        gems = Gem::Specification.stubs.select { |it| it.loaded_from.start_with?(PACKAGES) }
        directories = gems.filter_map(&:to_spec).flat_map(&:full_require_paths)
        named = directories.select { |it| names.any? { |name| File.file?("#{it}/#{name}.rb") } }
        (named | directories).flat_map do |directory|
          Dir.glob("**/*.rb", base: directory).map { |name| File.join(directory, name) }
        end
      end

      def compile_all(paths)
        budget = MAX_SOURCE_BYTES
        while (path = paths.shift)
          next if @files.key?(path) || $LOADED_FEATURES.include?(path) || !File.file?(path)
          next if File.size(path) > budget

          budget -= File.size(path)
          @files[path] = compile(path)
          paths.concat(libraries_in(path))
        end
      end

      # The parts of the standard library that a file names.
      def libraries_in(path)
        @libraries ||= Hash.new { |all, name| all[name] = $LOAD_PATH.resolve_feature_path(name) }
        File.binread(path).scan(REQUIRE).filter_map do |is_relative, name|
          next File.expand_path("../#{name.delete_suffix(".rb")}.rb", path) if is_relative

          kind, file = @libraries[name]
          file if kind == :rb
        end
      end

      # Stops `load` before the file runs, since `compile_file` gives its top level another label.
      # A file with an error or a warning is left to the program's own `require`.
      def compile(path)
        has_warned = false
        errors = Object.new
        errors.define_singleton_method(:write) { |*| has_warned = true }
        $stderr = errors
        # `load` would raise a syntax error only after the point at which it is stopped.
        Script.compile_file(path)
        code = catch(:compiled) do
          stop = TracePoint.new(:script_compiled) { |it| throw :compiled, it.instruction_sequence }
          stop.enable { load(path) }
        end
        code unless has_warned
      rescue ScriptError, StandardError
        nil
      ensure
        $stderr = STDERR
      end
    end
  end
end
